// Says, for each parameter, whether the difference between two runs is rounding or a fault, and which fault.
// docs/parity.md has the method. Nothing here communicates.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace isoshard {

// From the most to the least grave.
enum class Cause : std::uint8_t {
  DifferentWeights,
  NonFinite,
  AllZero,
  MissingShard,
  MisplacedShard,
  Reshaped,
  MissingParameter,
  ExtraParameter,
  Untied,
  MicroBatchWeights,
  StaleGradients,
  NotReduced,
  ConstantFactor,
  LowPrecisionAccumulation,
  Unexplained,
  Rounding,
  Identical,
};

constexpr bool is_finding(Cause cause) { return cause < Cause::Rounding; }

enum class Confidence : std::uint8_t { Certain, Likely, Unknown };

struct ComparedRun {
  std::string name;
  int ranks = 0;                    // Zero if unknown.
  std::vector<std::string> layers;  // The classes of the model's modules, if known.
  bool holds_weights = false;
};

struct ComparedTensor {
  at::Tensor values;       // Undefined if there is no gradient.
  bool is_listed = false;  // The run has the parameter, even if with no gradient.
  std::optional<at::ScalarType> stored_dtype;
  std::optional<at::ScalarType> compute_dtype;
  std::map<std::string, std::string> weight_hashes;
};

// Names that are one weight in one run, and have gradients of their own in the other.
struct BrokenTie {
  std::vector<std::string> names;
  std::size_t untied_run = 0;  // 0 or 1.
  bool is_recorded = false;    // Both runs say so. Otherwise the gradients must show it.
  double joint_error = 0;      // Of the untied gradients' sum, against the tied one.
};

// Relative errors.
struct ErrorRange {
  double low = 0;
  double high = 0;
};

// Some rows of a table, pooled.
struct RowError {
  std::int64_t place;  // The largest one's place, from 1, among all rows by the norm of their gradient.
  std::int64_t row;
  double relative_error;
};

struct Verdict {
  static constexpr double kUnset = std::numeric_limits<double>::quiet_NaN();

  std::string name;
  std::string layer;
  std::int64_t position = 0;  // In the order of `Comparison::add`.
  std::vector<std::int64_t> shape;

  double relative_error = kUnset;  // |second - first| / |first|
  double roundings = kUnset;       // The same, in units of the compute dtype's largest relative rounding error.
  double largest_difference = kUnset;
  std::vector<std::int64_t> largest_at;
  std::array<double, 2> values_there{kUnset, kUnset};
  ErrorRange expected{kUnset, kUnset};
  double factor = kUnset;  // second / first, for a constant factor.
  std::array<double, 2> errors_against_reference{kUnset, kUnset};
  std::vector<RowError> rows;  // For an embedding table.

  Cause cause = Cause::Identical;
  Confidence confidence = Confidence::Certain;
  std::string explanation;
  std::string fix;

  double cosine = kUnset;
  double length_ratio = kUnset;  // |second| / |first|
};

struct Diagnosis {
  at::ScalarType compute_dtype = at::kFloat;
  std::vector<Verdict> verdicts;  // The worst first.
  std::vector<std::string> summary;
  std::vector<std::string> assumptions;
  // The relative error of a typical tensor, and the most that rounding explains of it.
  double typical_error = 0;
  double typical_limit = 0;
};

// Takes one pair of tensors at a time, and keeps only statistics. The first run is the baseline.
class Comparison {
 public:
  // `compute_dtype` overrides what the runs record and what their values suggest.
  Comparison(ComparedRun first, ComparedRun second, std::optional<at::ScalarType> compute_dtype = {});

  // `healthy_errors` are relative errors that sound runs were measured to have. They replace the modelled range.
  void add(const std::string& name, const std::string& layer, const ComparedTensor& first, const ComparedTensor& second,
           const std::vector<double>& healthy_errors = {});
  void add_broken_tie(BrokenTie tie);
  Diagnosis diagnose() const;
  // As `diagnose`, but any differing bit is a finding.
  Diagnosis diagnose_exactly() const;

 private:
  std::shared_ptr<struct Evidence> evidence_;
};

// Keeps the figures of A against B, and takes each verdict from A and from B against a reference.
Diagnosis judge_by_reference(Diagnosis pair, const Diagnosis& first, const Diagnosis& second);

// |values - baseline| / |baseline|, in fp64.
double relative_error(const at::Tensor& baseline, const at::Tensor& values);

}  // namespace isoshard
