#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <tuple>

#include "isoshard/precision.h"
#include "parity/diagnosis.h"
#include "parity/expectation.h"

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
    case Cause::Untied: return "Untied weights";
    case Cause::MicroBatchWeights: return "Micro-batches that are weighted otherwise";
    case Cause::StaleGradients: return "Stale gradients";
    case Cause::NotReduced: return "Gradients that were not reduced";
    case Cause::ConstantFactor: return "A constant factor";
    case Cause::LowPrecisionAccumulation: return "Low-precision accumulation";
    case Cause::Rounding: return "Noise cannot be told from a fault";
    default: return "An unexplained difference";
  }
}

// A finding, or a difference that may be one.
bool needs_attention(const Verdict& verdict) {
  return is_finding(verdict.cause) || verdict.confidence == Confidence::Unknown;
}

double or_zero(double value) { return std::isnan(value) ? 0 : value; }

std::string which(Verdicts::const_iterator first, Verdicts::const_iterator end) {
  return str("'", first->name, "'", end - first > 1 ? str(" and ", end - first - 1, " more") : "");
}

template <typename Measure>
double median_of(Verdicts::const_iterator first, Verdicts::const_iterator end, const Measure& measure) {
  std::vector<double> values;
  for (; first != end; ++first) {
    if (const double value = measure(*first); std::isfinite(value)) values.push_back(value);
  }
  return quantile(values, 0.5);
}

// Where no cause can be named, this is what there is to go on.
std::string describe_pattern(Verdicts::const_iterator first, Verdicts::const_iterator end, std::size_t tensors) {
  constexpr std::size_t kMostLayers = 4;
  std::set<std::string> layers;
  for (auto verdict = first; verdict != end; ++verdict) layers.insert(verdict->layer);
  layers.erase("");
  const auto [earliest, latest] =
      std::minmax_element(first, end, [](const Verdict& a, const Verdict& b) { return a.position < b.position; });
  return str("These are ", end - first, " of ", tensors, " tensors",
             layers.empty() || layers.size() > kMostLayers ? "" : ", in " + c10::Join(" and ", layers) + " layers",
             end - first > 1 ? str(", from '", earliest->name, "' to '", latest->name, "'") : "", ". A typical one is ",
             percent(median_of(first, end, [](const Verdict& v) { return v.relative_error; })), " off and ",
             number(median_of(first, end, [](const Verdict& v) { return v.length_ratio; })),
             " times as large, with a cosine of ", std::setprecision(5),
             median_of(first, end, [](const Verdict& v) { return v.cosine; }), ", where 1 is parallel.");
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

void summarise_normal_differences(Diagnosis& diagnosis, Verdicts::const_iterator first) {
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
  if (!is_all) return;
  const double each = median_of(first, end, [](const Verdict& verdict) { return verdict.expected.high; });
  diagnosis.summary.push_back(str("A typical tensor differs by ", percent(diagnosis.typical_error),
                                  ". For a model like this in ", dtype_name(diagnosis.compute_dtype), ", expect up to ",
                                  percent(diagnosis.typical_limit), ". ", kHowToMatch));
  if (std::max(each, diagnosis.typical_limit) < 0.01) return;
  diagnosis.summary.push_back(str("A fault of up to ", percent(diagnosis.typical_limit), " in every tensor, or ",
                                  percent(each),
                                  " in one, could hide in that. To look closer, compare in float32, add "
                                  "--reference, or measure this model's range with isoshard.parity."));
}

// These explain other findings, however few tensors they are in.
bool comes_first(Cause cause) { return cause <= Cause::NonFinite || cause == Cause::Untied; }

}  // namespace

void summarise(Diagnosis& diagnosis) {
  std::map<Cause, std::int64_t> counts;
  for (const Verdict& verdict : diagnosis.verdicts) ++counts[verdict.cause];
  const auto severity = [&](const Verdict& verdict) {
    const double excess = needs_attention(verdict) ? 1 : verdict.expected.high;
    const bool goes_by_count = is_finding(verdict.cause) && !comes_first(verdict.cause);
    return std::tuple(!comes_first(verdict.cause), goes_by_count ? -counts[verdict.cause] : 0, verdict.cause,
                      !needs_attention(verdict), verdict.confidence, -or_zero(verdict.relative_error / excess),
                      verdict.position);
  };
  Verdicts& verdicts = diagnosis.verdicts;
  std::sort(verdicts.begin(), verdicts.end(), [&](const auto& a, const auto& b) { return severity(a) < severity(b); });
  diagnosis.summary.clear();
  auto first = verdicts.cbegin();
  while (first != verdicts.cend() && needs_attention(*first)) {
    const auto end = std::find_if(first, verdicts.cend(), [&](const Verdict& other) {
      const bool shares_fix = other.confidence == first->confidence || other.fix == first->fix;
      return other.cause != first->cause || !shares_fix;
    });
    const bool is_guess = first->confidence == Confidence::Unknown && first->cause < Cause::Unexplained;
    diagnosis.summary.push_back(str(title_of(first->cause), is_guess ? ", possibly," : "", " in ", which(first, end),
                                    ". ", first->explanation, " ", first->fix));
    if (first->cause == Cause::Unexplained) diagnosis.summary.push_back(describe_pattern(first, end, verdicts.size()));
    first = end;
  }
  if (first != verdicts.cend()) summarise_normal_differences(diagnosis, first);
}

}  // namespace isoshard::parity
