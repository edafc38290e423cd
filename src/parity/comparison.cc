#include "isoshard/comparison.h"

#include <algorithm>
#include <cctype>

#include "isoshard/precision.h"
#include "parity/diagnosis.h"

namespace isoshard {
namespace parity {

bool Pair::is_named(const char* part) const {
  std::string lower = name;
  std::transform(lower.begin(), lower.end(), lower.begin(), [](unsigned char symbol) { return std::tolower(symbol); });
  return lower.find(part) != std::string::npos;
}

bool Pair::is_table() const {
  if (dimensions() != 2) return false;
  if (!layer.empty()) return layer.find("Embedding") != std::string::npos;
  return is_named("emb") || is_named("wte") || is_named("wpe") || is_named("tok") || is_named("shared.weight");
}

bool Pair::is_norm() const {
  if (dimensions() != 1) return false;
  return layer.empty() ? is_named("norm") || is_named("ln_") : layer.find("Norm") != std::string::npos;
}

namespace {

// Row statistics take 24 bytes a row, which would outweigh narrower rows.
constexpr std::int64_t kNarrowestRow = 8;

std::optional<bool> weights_differ(const ComparedTensor& first, const ComparedTensor& second) {
  if (!first.stored_dtype || !second.stored_dtype) return {};
  at::ScalarType coarsest = at::kFloat;
  for (const at::ScalarType dtype : {*first.stored_dtype, *second.stored_dtype}) {
    if (elementSize(dtype) == 2 && rounding_of(dtype) > 0) {
      // Two roundings of one weight cannot be told from two weights.
      if (coarsest != at::kFloat && coarsest != dtype) return {};
      coarsest = dtype;
    }
  }
  const auto a = first.weight_hashes.find(dtype_name(coarsest));
  const auto b = second.weight_hashes.find(dtype_name(coarsest));
  if (a == first.weight_hashes.end() || b == second.weight_hashes.end()) return {};
  return a->second != b->second;
}

void measure(Pair& pair, const std::array<at::Tensor, 2>& flat, const std::vector<int>& rank_counts) {
  const double largest = std::max(pair.sides[0].survey.largest, pair.sides[1].survey.largest);
  pair.elements = flat[0].numel();
  pair.distance = distance(flat[0], flat[1], largest);
  if (pair.distance->difference == 0 || pair.dimensions() == 0) return;
  const std::int64_t rows = pair.sides[0].shape[0];
  // Spares most healthy pairs the search.
  const bool is_far = pair.distance->relative_error() > 1e-4 && pair.distance->largest_difference > largest / 64;
  for (const std::size_t index : {1, 0}) {
    Side& side = pair.sides.at(index);
    side.lost = find_lost_shard(side.survey.longest_zeros, flat.at(1 - index), rows, rank_counts);
    if (pair.moved || !is_far) continue;
    pair.moved =
        find_moved_shard(flat.at(index), flat.at(1 - index), rows, pair.distance->largest_at, largest, rank_counts);
  }
  const bool may_be_table = pair.is_table() || (pair.layer.empty() && pair.dimensions() == 2);
  if (may_be_table && pair.elements / rows >= kNarrowestRow) pair.rows = row_pattern(flat[0], flat[1], rows, largest);
}

Verdict figures_of(const Pair& pair, const Expectation& expectation) {
  Verdict verdict{
      .name = pair.name, .layer = pair.layer, .shape = pair.sides.at(pair.sides[0].has_values ? 0 : 1).shape};
  if (!pair.distance) return verdict;
  verdict.relative_error = pair.distance->relative_error();
  verdict.cosine = pair.distance->cosine;
  verdict.length_ratio = pair.distance->norms[1] / pair.distance->norms[0];
  verdict.roundings = verdict.relative_error / expectation.rounding();
  verdict.largest_difference = pair.distance->largest_difference;
  verdict.expected = expectation.range_for(pair);
  if (verdict.largest_difference == 0) return verdict;
  verdict.values_there = pair.distance->values_there;
  std::int64_t rest = pair.distance->largest_at / (c10::isComplexType(pair.sides[0].dtype) ? 2 : 1);
  for (auto size = verdict.shape.rbegin(); size != verdict.shape.rend(); rest /= *size++) {
    verdict.largest_at.insert(verdict.largest_at.begin(), rest % *size);
  }
  return verdict;
}

// Against a reference, the better of two runs in one dtype shows what rounding does to this very model.
void flag_the_much_worse_run(Diagnosis& pair, const std::array<double, 2>& typical_errors) {
  constexpr double kTimesWorse = 4;
  const std::size_t worse = typical_errors[1] > typical_errors[0] ? 1 : 0;
  const double better = typical_errors.at(1 - worse);
  if (better < rounding_of(pair.compute_dtype) / 4) return;
  pair.typical_limit = std::min(pair.typical_limit, std::max(kTimesWorse * better, 1e-4));
  if (typical_errors.at(worse) <= std::max(kTimesWorse * better, 1e-4)) return;
  for (Verdict& verdict : pair.verdicts) {
    const std::array<double, 2>& errors = verdict.errors_against_reference;
    if (is_finding(verdict.cause) || !(errors.at(worse) > kTimesWorse * errors.at(1 - worse))) continue;
    verdict.cause = Cause::Unexplained;
    verdict.confidence = Confidence::Unknown;
    verdict.explanation =
        c10::str("In ", worse == 0 ? "A" : "B", " it is ", percent(errors.at(worse)),
                 " from the reference, and in the other run only ", percent(errors.at(1 - worse)), ".");
    verdict.fix = "Check that the runs have the same batches and loss, and weight their micro-batches alike.";
  }
}

// Two runs that both have nothing but zeros agree, and are both broken.
void flag_if_all_zero(const Evidence& evidence, std::vector<Verdict>& verdicts) {
  const auto is_zero = [](const Pair& p) { return p.sides[0].survey.nonzeros + p.sides[1].survey.nonzeros == 0; };
  if (!std::ranges::all_of(evidence.pairs, is_zero)) return;
  for (Verdict& verdict : verdicts) {
    if (is_finding(verdict.cause)) continue;
    verdict.cause = Cause::AllZero;
    verdict.explanation = "Neither run has any value but zero.";
    verdict.fix = "Dump after the backward and before zero_grad, and run `isoshard doctor` to check PreMulSum.";
  }
}

}  // namespace
}  // namespace parity

Comparison::Comparison(ComparedRun first, ComparedRun second, std::optional<at::ScalarType> compute_dtype)
    : evidence_(std::make_shared<Evidence>(Evidence{{std::move(first), std::move(second)}, compute_dtype})) {
  Precision{.param_dtype = compute_dtype}.validate();
}

void Comparison::add(const std::string& name, const std::string& layer, const ComparedTensor& first,
                     const ComparedTensor& second, const std::vector<double>& healthy_errors) {
  const auto& hashes = (first.weight_hashes.empty() ? second : first).weight_hashes;
  parity::Pair pair{.name = name,
                    .layer = layer,
                    .weights_differ = parity::weights_differ(first, second),
                    .weight_hash = hashes.empty() ? "" : hashes.begin()->second,
                    .healthy_errors = healthy_errors};
  std::array<at::Tensor, 2> flat;
  for (const std::size_t index : {0, 1}) {
    const ComparedTensor& tensor = index == 0 ? first : second;
    parity::Side& side = pair.sides.at(index);
    side = {.is_listed = tensor.is_listed, .stored_dtype = tensor.stored_dtype, .compute_dtype = tensor.compute_dtype};
    if (!tensor.values.defined() || tensor.values.numel() == 0) continue;
    side.has_values = true;
    side.shape = tensor.values.sizes().vec();
    side.dtype = tensor.values.scalar_type();
    flat.at(index) = parity::flattened(tensor.values);
    side.survey = parity::survey(flat.at(index));
    side.has_short_values = parity::has_short_values(flat.at(index), std::max(1, evidence_->runs.at(index).ranks));
  }
  const bool have_values = flat[0].defined() && flat[1].defined();
  if (have_values && pair.sides[0].shape == pair.sides[1].shape) {
    if (flat[0].numel() != flat[1].numel()) {  // One is complex.
      flat = {parity::flattened(first.values.to(at::kComplexDouble)),
              parity::flattened(second.values.to(at::kComplexDouble))};
      pair.sides[0].dtype = c10::toComplexType(c10::promoteTypes(pair.sides[0].dtype, at::kFloat));
    }
    parity::measure(pair, flat, parity::likely_rank_counts(evidence_->runs[0].ranks, evidence_->runs[1].ranks));
  }
  if (flat[0].defined() || flat[1].defined() || pair.weights_differ.value_or(false)) {
    evidence_->pairs.push_back(std::move(pair));
  }
}

void Comparison::add_broken_tie(BrokenTie tie) { evidence_->broken_ties.push_back(std::move(tie)); }

Diagnosis Comparison::diagnose() const {
  const std::vector<parity::Pair>& pairs = evidence_->pairs;
  const parity::Expectation expectation(*evidence_);
  const bool weights_differ =
      std::ranges::any_of(pairs, [](const parity::Pair& p) { return p.weights_differ.value_or(false); });
  Diagnosis diagnosis{.compute_dtype = expectation.dtype,
                      .typical_error = expectation.typical_error,
                      .typical_limit = expectation.typical_limit};
  for (const parity::Pair& pair : pairs) {
    Verdict verdict = parity::figures_of(pair, expectation);
    verdict.position = static_cast<std::int64_t>(diagnosis.verdicts.size());
    parity::name_cause(pair, *evidence_, expectation, weights_differ, verdict);
    if (pair.is_table() || verdict.cause == Cause::LowPrecisionAccumulation) verdict.rows = pair.rows.profile;
    diagnosis.verdicts.push_back(std::move(verdict));
  }
  parity::name_patterns(*evidence_, expectation, diagnosis.verdicts);
  parity::flag_if_all_zero(*evidence_, diagnosis.verdicts);
  parity::leave_undecided(*evidence_, expectation, diagnosis.verdicts);
  if (!expectation.assumption.empty()) diagnosis.assumptions.push_back(expectation.assumption);
  for (const ComparedRun& run : evidence_->runs) {
    if (run.ranks > 0) continue;
    diagnosis.assumptions.push_back(run.name +
                                    (run.holds_weights ? " is taken to hold weights."
                                                       : " does not say how it was made, so the "
                                                         "same starting weights are assumed.") +
                                    " Layer types are guessed from names.");
  }
  parity::summarise(diagnosis);
  return diagnosis;
}

Diagnosis Comparison::diagnose_exactly() const {
  Diagnosis diagnosis = diagnose();
  for (Verdict& verdict : diagnosis.verdicts) {
    const std::optional<parity::Distance>& distance = evidence_->pairs.at(verdict.position).distance;
    const std::int64_t unlike = distance ? distance->unequal + distance->unlike_zeros : -1;
    if (is_finding(verdict.cause) || unlike == 0) continue;
    verdict.cause = Cause::Unexplained;
    verdict.confidence = Confidence::Certain;
    verdict.explanation = distance ? c10::str("Its bits differ in ", unlike, " places, by no more than rounding.")
                                   : "It is all zero in one run, and absent from the other.";
    verdict.fix = parity::kHowToMatch;
  }
  parity::summarise(diagnosis);
  return diagnosis;
}

Diagnosis judge_by_reference(Diagnosis pair, const Diagnosis& first, const Diagnosis& second) {
  std::map<std::string, Verdict> verdicts;
  for (Verdict& verdict : pair.verdicts) verdicts.emplace(verdict.name, std::move(verdict));
  std::map<std::string, const Verdict*> worst_by_name;
  for (const std::size_t index : {0, 1}) {
    for (const Verdict& against : (index == 0 ? first : second).verdicts) {
      const Verdict unseen{.name = against.name, .position = static_cast<std::int64_t>(verdicts.size())};
      verdicts.try_emplace(against.name, unseen).first->second.errors_against_reference.at(index) =
          against.relative_error;
      const Verdict*& worst = worst_by_name.try_emplace(against.name, &against).first->second;
      if (against.cause < worst->cause) worst = &against;
    }
  }
  pair.verdicts.clear();
  for (auto& [name, verdict] : verdicts) {
    const auto worst = worst_by_name.find(name);
    if (worst != worst_by_name.end() && (is_finding(worst->second->cause) || is_finding(verdict.cause))) {
      const Verdict& against = *worst->second;
      std::tie(verdict.cause, verdict.confidence, verdict.explanation, verdict.fix, verdict.factor) =
          std::tie(against.cause, against.confidence, against.explanation, against.fix, against.factor);
    }
    pair.verdicts.push_back(std::move(verdict));
  }
  parity::flag_the_much_worse_run(pair, {first.typical_error, second.typical_error});
  for (const std::string& assumption : first.assumptions) {
    if (std::ranges::find(pair.assumptions, assumption) == pair.assumptions.end()) {
      pair.assumptions.push_back(assumption);
    }
  }
  parity::summarise(pair);
  return pair;
}

double relative_error(const at::Tensor& baseline, const at::Tensor& values) {
  const at::Tensor first = parity::flattened(baseline);
  const at::Tensor second = parity::flattened(values);
  TORCH_CHECK(first.numel() == second.numel(), "isoshard: relative_error needs tensors of one size.");
  const double largest = std::max(parity::survey(first).largest, parity::survey(second).largest);
  return parity::distance(first, second, largest).relative_error();
}

}  // namespace isoshard
