#include "parity/summary.h"

#include <algorithm>
#include <cmath>
#include <tuple>

#include "isoshard/precision.h"
#include "parity/expectation.h"
#include "parity/wording.h"

namespace isoshard::parity {
namespace {

using c10::str;
using Verdicts = std::vector<Verdict>;

const char* title_of(Cause cause) {
  switch (cause) {
    case Cause::DifferentWeights: return "Different starting weights";
    case Cause::NonFinite: return "NaN or infinity";
    case Cause::AllZero: return "All zeros";
    case Cause::MissingShard: return "A missing shard";
    case Cause::MisplacedShard: return "A misplaced shard";
    case Cause::Reshaped: return "A reshaped parameter";
    case Cause::MissingParameter: return "A missing parameter";
    case Cause::ExtraParameter: return "An extra parameter";
    case Cause::ConstantFactor: return "A constant factor";
    case Cause::LowPrecisionAccumulation: return "Low-precision accumulation";
    default: return "An unexplained difference";
  }
}

double or_zero(double value) { return std::isnan(value) ? 0 : value; }

std::string which(Verdicts::const_iterator first, Verdicts::const_iterator end) {
  return str("'", first->name, "'", end - first > 1 ? str(" and ", end - first - 1, " more") : "");
}

// What worries users is the absolute difference, which is large wherever the gradient is.
std::string explain_largest(const Verdict& verdict, at::ScalarType dtype) {
  const double value = std::max(std::abs(verdict.values_there[0]), std::abs(verdict.values_there[1]));
  const double step = std::ldexp(2 * rounding_of(dtype), std::ilogb(value));
  const std::string start = str("The largest absolute difference, ", number(verdict.largest_difference), " in '",
                                verdict.name, "' at ", at::IntArrayRef(verdict.largest_at), ", ");
  if (verdict.largest_difference > 2 * step) {
    return str(start, "is the rounding of the large terms in its sum: that whole tensor is off by ",
               percent(verdict.relative_error), ".");
  }
  return str(start, "looks large only because the value there is ", number(value), ", where neighbouring ",
             dtype_name(dtype), " numbers are ", number(step), " apart. It is the rounding of a large value.");
}

void reassure(Diagnosis& diagnosis, Verdicts::const_iterator first) {
  const auto end = diagnosis.verdicts.cend();
  const bool is_all = first == diagnosis.verdicts.begin();
  const auto count = end - first;
  if (first->cause == Cause::Identical) {
    diagnosis.summary.push_back(str(is_all ? "The runs are identical, in all " : "The other ", count,
                                    is_all ? " tensors." : " tensors are identical."));
    return;
  }
  diagnosis.summary.push_back(str(is_all ? "The difference is normal: all " : "The other ", count,
                                  " tensors are within what rounding in ", dtype_name(diagnosis.compute_dtype),
                                  " explains."));
  const auto largest = std::max_element(first, end, [](const Verdict& a, const Verdict& b) {
    return or_zero(a.largest_difference) < or_zero(b.largest_difference);
  });
  if (is_all && largest->largest_difference > 0) {
    diagnosis.summary.push_back(explain_largest(*largest, diagnosis.compute_dtype));
  }
  const auto remarked = std::find_if(first, end, [](const Verdict& verdict) { return !verdict.explanation.empty(); });
  if (remarked != end) diagnosis.summary.push_back(str("'", remarked->name, "' stands out. ", remarked->explanation));
  constexpr double kBlunt = 0.25;
  if (2 * std::count_if(first, end, [](const Verdict& verdict) { return verdict.expected.high > kBlunt; }) > count) {
    diagnosis.summary.emplace_back(
        "This model is so sensitive to rounding that a fault of 25% could hide in it. Compare in float32 as well.");
  }
}

}  // namespace

void summarise(Diagnosis& diagnosis) {
  const auto gravity = [](const Verdict& verdict) {
    const double excess = is_finding(verdict.cause) ? 1 : verdict.expected.high;
    return std::tuple(verdict.cause, verdict.confidence, -or_zero(verdict.relative_error / excess), verdict.position);
  };
  Verdicts& verdicts = diagnosis.verdicts;
  std::sort(verdicts.begin(), verdicts.end(), [&](const auto& a, const auto& b) { return gravity(a) < gravity(b); });
  diagnosis.summary.clear();
  auto first = verdicts.cbegin();
  while (first != verdicts.cend() && is_finding(first->cause)) {
    const auto end = std::find_if(first, verdicts.cend(), [&](const Verdict& other) {
      const bool shares_fix = other.confidence == first->confidence || other.fix == first->fix;
      return other.cause != first->cause || !shares_fix;
    });
    const bool is_guess = first->confidence == Confidence::Unknown && first->cause != Cause::Unexplained;
    diagnosis.summary.push_back(str(title_of(first->cause), is_guess ? ", possibly," : "", " in ", which(first, end),
                                    ". ", first->explanation, " ", first->fix));
    first = end;
  }
  if (first != verdicts.cend()) reassure(diagnosis, first);
}

}  // namespace isoshard::parity
