#include "parity/expectation.h"

#include <c10/util/StringUtil.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "isoshard/precision.h"

namespace isoshard::parity {
namespace {

// In units of sqrt(u).
constexpr double kSmoothLeast = 0.5;
constexpr double kSmoothMost = 2.5;
constexpr double kForEachChoice = 3.5;
constexpr double kWithinExpert = 6;
constexpr double kWithinRouter = 10;
// For the typical error. Training makes activations larger and sharper, and so rounding weighs more.
constexpr double kTypicalUntrained = 0.5;
constexpr double kTypicalTrained = 1.5;
constexpr double kTypicalForChoices = 0.5;
constexpr double kTypicalForEachConvolution = 1.7;
// A trained model's logits can be so large that fp32 gives a tenth of this.
constexpr double kTypicalInFp32 = 2e-3;
// How many times the typical error one parameter may have.
constexpr double kSpread = 12;
constexpr double kSpreadInFp32 = 100;
constexpr double kSpreadOfConvolutions = 2;
constexpr std::int64_t kFewElements = 512;
constexpr double kMeasuredSpread = 4;
// In fp32 a choice seldom flips, but one flip among 40,000 does this much.
constexpr double kOneFlip = 5e-3;
// Unrelated gradients differ by 1.4.
constexpr double kWidest = 0.7;
// In units of u. Torch's CPU kernel passes this at about a thousand tokens.
constexpr double kNarrowNorm = 48;
// A gradient far smaller than is typical is what is left after terms of typical size have cancelled.
constexpr double kCancelled = 0.02;

double median(std::vector<double> values) { return quantile(std::move(values), 0.5); }

std::string module_of(const Pair& pair) { return pair.name.substr(0, pair.name.rfind('.') + 1); }

bool has_layer(const Evidence& evidence, const char* part) {
  return std::ranges::any_of(evidence.runs, [&](const ComparedRun& run) {
    return std::ranges::any_of(run.layers,
                               [&](const std::string& layer) { return layer.find(part) != std::string::npos; });
  });
}

// One layer that shows it is enough: where other arithmetic follows, as after a weight norm, the digits fill up. A
// vector does not count. If its terms cancel, as a key's bias's do, what is left has few digits in any dtype.
bool any_has_short_values(const Evidence& evidence, std::size_t side) {
  const auto is_matrix = [](const Pair& pair) { return pair.dimensions() > 1 && !pair.is_table(); };
  const bool has_matrices = std::ranges::any_of(evidence.pairs, is_matrix);
  return std::ranges::any_of(evidence.pairs, [&](const Pair& pair) {
    return pair.sides.at(side).has_short_values.value_or(false) && (has_matrices ? is_matrix(pair) : !pair.is_table());
  });
}

// Norms start as ones and zeros, so they have the same values until training has begun.
bool is_untrained(const Evidence& evidence) {
  std::set<std::string> seen;
  std::size_t norms = 0;
  for (const Pair& pair : evidence.pairs) {
    if (!pair.is_norm() || pair.weight_hash.empty()) continue;
    ++norms;
    seen.insert(pair.weight_hash);
  }
  return norms > 1 && 2 * seen.size() <= norms;
}

}  // namespace

double rounding_of(at::ScalarType dtype) {
  switch (c10::toRealValueType(dtype)) {
    case at::kDouble: return 0x1p-53;
    case at::kFloat: return 0x1p-24;
    case at::kHalf: return 0x1p-11;
    case at::kBFloat16: return 0x1p-8;
    case at::kFloat8_e4m3fn:
    case at::kFloat8_e4m3fnuz: return 0x1p-4;
    default: return c10::isFloatingType(dtype) ? 0x1p-3 : 0;
  }
}

Expectation::Expectation(const Evidence& evidence) {
  choose_dtype(evidence);
  survey_errors(evidence);
  set_limit(evidence);
  if (!common_factor) return;
  // Gradients of other data have some ratio too, and those of nearly the same data are nearly parallel.
  const double times = std::max(std::abs(*common_factor), 1 / std::abs(*common_factor));
  const bool is_whole = times > 1.5 && std::abs(times / std::round(times) - 1) < 0.01 + typical_error / 4;
  if (typical_error <= (is_whole ? 1 : 0.5) * typical_limit + 1e-6) return;
  common_factor.reset();
  is_all_off = true;
  limit_ = std::min(limit_, typical_limit);
}

void Expectation::choose_dtype(const Evidence& evidence) {
  if (evidence.compute_dtype) {
    dtype = *evidence.compute_dtype;
    return;
  }
  // One coarse layer's noise reaches every gradient.
  std::array<bool, 2> is_recorded{};
  for (const Pair& pair : evidence.pairs) {
    for (std::size_t index = 0; index < 2; ++index) {
      const Side& side = pair.sides.at(index);
      is_recorded.at(index) = is_recorded.at(index) || side.compute_dtype;
      for (const auto used : {side.compute_dtype, side.stored_dtype, std::optional(side.dtype)}) {
        if (!used || elementSize(*used) == 1 || rounding_of(*used) <= rounding()) continue;
        dtype = c10::toRealValueType(*used);
      }
    }
  }
  if (is_recorded[0] && is_recorded[1]) return;
  const bool is_narrow = elementSize(dtype) == 2;
  if (is_narrow && (is_recorded[0] || is_recorded[1])) return;
  std::string reason = "it is the narrowest dtype in the files";
  for (std::size_t index = 0; index < 2 && !is_narrow; ++index) {
    if (!any_has_short_values(evidence, index)) continue;
    dtype = at::kBFloat16;
    reason = "the values in " + evidence.runs.at(index).name + " have as few digits as 16-bit arithmetic leaves";
  }
  assumption = c10::str("No compute dtype is recorded. It is assumed to be ", dtype_name(dtype), ", since ", reason,
                        ". --dtype overrides that.");
}

void Expectation::survey_errors(const Evidence& evidence) {
  std::vector<double> errors;
  std::vector<double> of_matrices;
  std::vector<double> factors_of_matrices;
  std::vector<double> factors;
  std::vector<double> sizes;
  std::vector<double> healthy;
  for (const Pair& pair : evidence.pairs) {
    if (!pair.distance || rounding_of(pair.sides[0].dtype) == 0) continue;
    const Distance& distance = *pair.distance;
    const double size = distance.norms[0] / std::sqrt(static_cast<double>(pair.elements));
    sizes.push_back(size);
    sizes_by_module_[module_of(pair)] = std::max(sizes_by_module_[module_of(pair)], size);
    if (!pair.healthy_errors.empty()) healthy.push_back(median(pair.healthy_errors));
    // A factor would explain any two single numbers.
    if (pair.elements < 4 || distance.norms[0] == 0 || distance.norms[1] == 0) continue;
    factors.push_back(distance.factor());
    if (pair.is_table()) continue;
    errors.push_back(std::min(distance.relative_error(), distance.error_after_factor()));
    if (pair.dimensions() < 2) continue;
    of_matrices.push_back(errors.back());
    factors_of_matrices.push_back(factors.back());
  }
  // Most of a model's tensors may be vectors, which have faults of their own.
  if (of_matrices.size() >= 4) {
    errors = std::move(of_matrices);
    factors = std::move(factors_of_matrices);
  }
  typical_error = median(errors);
  high_error = quantile(errors, 0.9);
  typical_size_ = median(sizes);
  typical_healthy_error_ = median(healthy);
  if (factors.empty()) return;
  const double factor = median(factors);
  const double noise = std::max({4 * rounding(), std::sqrt(rounding()) / 4, 1.5 * typical_error, 1e-6});
  if (factor < 0 || std::abs(std::log(factor)) > noise) common_factor = factor;
}

void Expectation::set_limit(const Evidence& evidence) {
  const double root = std::sqrt(rounding());
  const bool holds_weights = evidence.runs[0].holds_weights || evidence.runs[1].holds_weights;
  const double in_fp32 = dtype == at::kFloat && !holds_weights ? 1 : 0;
  const bool is_trained = !holds_weights && !is_untrained(evidence);
  // A trained model has a few tensors that are far noisier than the rest.
  const double for_outliers = is_trained ? kSpread / 2 * std::min(typical_error, kTypicalTrained * root) : 0;
  const double spread = is_trained && dtype == at::kFloat ? kSpreadInFp32 : kSpread;
  widest_limit = std::max({kSmoothMost * root, in_fp32 * kOneFlip, for_outliers});
  limit_ = std::clamp(spread * typical_error, kSmoothLeast * root, widest_limit);
  typical_limit = widest_limit;
  if (holds_weights) return;
  const auto count = [&](const auto& is_one) {
    return static_cast<double>(std::ranges::count_if(evidence.pairs, is_one));
  };
  const bool has_kinks = has_layer(evidence, "ReLU") || has_layer(evidence, "MaxPool");
  const bool may_have_kinks = has_kinks || evidence.runs[0].layers.empty() || has_layer(evidence, "BatchNorm");
  convolutions = count([](const Pair& pair) { return pair.dimensions() > 3; });
  normed_convolutions =
      has_layer(evidence, "BatchNorm") || (has_kinks && has_layer(evidence, "GroupNorm")) ? convolutions : 0;
  const double kinked = may_have_kinks ? convolutions : 0;
  const bool has_routers =
      count([](const Pair& pair) { return pair.is_named("expert") || pair.is_named("router"); }) > 0;
  const double choices = std::max(kinked, has_kinks || has_routers ? 1.0 : 0.0);
  has_choices_ = choices > 0;
  if (has_choices_) {
    limit_ = std::clamp(kForEachChoice * root * std::sqrt(choices),
                        std::min(kWidest, std::max(limit_, in_fp32 * kOneFlip)), kWidest);
    widest_limit = std::max(widest_limit, limit_);
    // So many choices flip in each convolution that all layers are about equally far off.
    const double from_others =
        std::max({kSpreadOfConvolutions * high_error, kForEachChoice * root, in_fp32 * kOneFlip});
    if (kinked > 1) limit_ = std::min(limit_, from_others);
  }
  const double smooth =
      (is_trained || convolutions > 1 ? kTypicalTrained : kTypicalUntrained) + (has_choices_ ? kTypicalForChoices : 0);
  typical_limit = std::max(smooth, kTypicalForEachConvolution * std::sqrt(kinked)) * root;
  typical_limit = std::clamp(typical_limit, in_fp32 * (kinked > 0 ? kOneFlip : kTypicalInFp32), kWidest);
  if (typical_healthy_error_ > 0) typical_limit = std::max(2 * rounding(), kMeasuredSpread * typical_healthy_error_);
  is_all_off = typical_error > typical_limit + 1e-6;
  if (is_all_off) limit_ = std::min(limit_, typical_limit);
}

bool Expectation::is_narrow_norm(const Pair& pair) const {
  return pair.is_norm() && (pair.layer.empty() || pair.layer == "LayerNorm") && elementSize(dtype) == 2;
}

double Expectation::usual_limit(const Pair& pair) const {
  const double stored = std::max(rounding_of(pair.sides[0].dtype), rounding_of(pair.sides[1].dtype));
  if (stored == 0) return 0;
  if (!pair.healthy_errors.empty()) return std::max(2 * rounding(), kMeasuredSpread * typical_healthy_error_);
  const double flips = pair.is_router() ? kWithinRouter : pair.is_named("expert") ? kWithinExpert : 0;
  return std::max(
      {limit_, 2 * stored, flips * std::sqrt(rounding()), is_narrow_norm(pair) ? kNarrowNorm * rounding() : 0});
}

double Expectation::norm_of_neighbours(const Pair& pair) const {
  const auto module = sizes_by_module_.find(module_of(pair));
  const bool has_sibling = pair.dimensions() < 2 && module != sizes_by_module_.end();
  return std::max(has_sibling ? module->second : 0, kCancelled * typical_size_) *
         std::sqrt(static_cast<double>(pair.elements));
}

ErrorRange Expectation::range_for(const Pair& pair) const {
  const double limit = usual_limit(pair);
  if (limit == 0) return {};
  if (!pair.healthy_errors.empty()) {
    const auto [least, most] = std::ranges::minmax_element(pair.healthy_errors);
    return {*least / kMeasuredSpread, std::max(limit, kMeasuredSpread * *most)};
  }
  const double norm = pair.distance->norms[0];
  const double noise = std::max(kSpread * high_error, kSmoothLeast * std::sqrt(rounding()));
  // The norm layers' own allowance is already for a sum of large terms.
  const double cancelling = norm == 0 ? 0 : std::min({limit, limit_, noise}) * norm_of_neighbours(pair) / norm;
  // A narrow layer, such as a gate, sees so few choices that one flip can change it wholly.
  const bool is_narrow = has_choices_ && pair.elements <= kFewElements && !is_all_off;
  return {rounding() / 4, std::max({limit, cancelling, is_narrow ? kSpread * typical_error : 0})};
}

double Expectation::negligible_norm(const Pair& pair) const {
  return usual_limit(pair) == 0 ? 0 : (pair.dimensions() < 2 ? 8 : 1) * rounding() * norm_of_neighbours(pair);
}

}  // namespace isoshard::parity
