#include <algorithm>
#include <optional>

#include "parity/diagnosis.h"

namespace isoshard::parity {
namespace {

// Norms and ReLUs amplify a difference in every layer, so from this depth on it may grow without bound.
constexpr double kChaoticConvolutions = 20;
constexpr double kChaoticInFp32 = 0.1;
// A gradient that noise has changed wholly is still about as long.
constexpr double kChaoticLengths = 2.5;
// A 16-bit sum that is further off than this has stopped growing, which is a fault.
constexpr double kNarrowSum = 0.6;
// Or this many times the typical error, which is large where a trained model's terms cancel.
constexpr double kNarrowSumSpread = 12;
// A lost half of the rows gives 0.7.
constexpr double kUnrelated = 0.9;

// A router that picks by a hard maximum has a gradient only where two scores tie, and rounding decides where they do.
bool may_come_from_ties(const Pair& pair, const Verdict& verdict) {
  const bool has_zeros = std::min(pair.sides[0].survey.nonzeros, pair.sides[1].survey.nonzeros) < pair.elements;
  const bool is_stated = verdict.confidence == Confidence::Certain && verdict.cause != Cause::AllZero;
  return pair.is_router() && has_zeros && !is_stated && verdict.relative_error > kUnrelated;
}

std::optional<Naming> doubt_about(const Pair& pair, const Verdict& verdict, const Expectation& expectation) {
  const bool is_narrow = elementSize(expectation.dtype) == 2;
  // A 16-bit sum of like terms falls short by much the same factor in every element.
  const bool may_fall_short = expectation.is_narrow_norm(pair) && !expectation.common_factor;
  const bool is_open = verdict.cause >= (may_fall_short ? Cause::ConstantFactor : Cause::Unexplained);
  if (!pair.healthy_errors.empty() || expectation.dtype == at::kDouble) return {};
  const auto doubt = [&](const char* reason) {
    const std::string size = verdict.cause == Cause::AllZero
                                 ? verdict.explanation
                                 : c10::str("It is ", percent(verdict.relative_error), " off.");
    return Naming{Cause::Rounding, c10::str(size, " ", reason),
                  c10::str("Repeat both runs in ", is_narrow ? "float32" : "float64",
                           ", and compare those: a fault would stay, and noise would not.")};
  };
  if (is_narrow && may_come_from_ties(pair, verdict)) {
    return doubt("Rounding alone can do that to a router whose gradient comes only from tokens whose scores tie.");
  }
  const bool is_guess = verdict.cause == Cause::LowPrecisionAccumulation && verdict.confidence == Confidence::Unknown;
  if (is_narrow && is_guess && pair.is_table() && verdict.relative_error <= expectation.range_for(pair).high) {
    return doubt("A 16-bit sum of the table's rows can do that, and so can rounding, since all rows are equally off.");
  }
  if (!is_open) return {};
  const bool is_vector = pair.dimensions() < 2;
  if (expectation.normed_convolutions >= kChaoticConvolutions) {
    const double lengths = std::max(verdict.length_ratio, 1 / verdict.length_ratio);
    if (is_narrow ? is_vector || lengths < kChaoticLengths : expectation.typical_error < kChaoticInFp32) {
      return doubt("Rounding alone can do that in so deep a network, since its norms and ReLUs amplify it.");
    }
  }
  const double widest = std::max(kNarrowSum, kNarrowSumSpread * expectation.typical_error);
  if (!is_narrow || expectation.is_all_off || verdict.relative_error > widest) return {};
  if (expectation.is_narrow_norm(pair)) {
    return doubt("Rounding alone can do that on the CPU, where LayerNorm sums its gradients in 16 bits.");
  }
  if (is_vector && expectation.convolutions > 1) {
    return doubt("Rounding alone can do that, since it is a sum over all pixels, whose terms may nearly cancel.");
  }
  return {};
}

}  // namespace

void leave_undecided(const Evidence& evidence, const Expectation& expectation, std::vector<Verdict>& verdicts) {
  if (evidence.runs[0].holds_weights || evidence.runs[1].holds_weights) return;
  std::vector<std::pair<Verdict*, Naming>> doubts;
  for (std::size_t index = 0; index < verdicts.size(); ++index) {
    if (!is_finding(verdicts[index].cause)) continue;
    std::optional<Naming> doubt = doubt_about(evidence.pairs[index], verdicts[index], expectation);
    if (!doubt) return;
    doubts.emplace_back(&verdicts[index], std::move(*doubt));
  }
  for (const auto& [verdict, doubt] : doubts) doubt.give_to(*verdict, Confidence::Unknown);
}

}  // namespace isoshard::parity
