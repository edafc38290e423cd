// How far two healthy runs may differ. The constants are fitted on the "fit" set of benchmarks/diagnosis.py.
//
// Smooth operators leave an error of a few u, the compute dtype's largest relative rounding error. Where rounding
// can flip a choice (a ReLU, a maximum, a router), a share of about u of the choices flip, and the error is about
// sqrt(u) for each such layer.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "parity/evidence.h"

namespace isoshard::parity {

// Zero for integers.
double rounding_of(at::ScalarType dtype);

class Expectation {
 public:
  explicit Expectation(const Evidence& evidence);

  at::ScalarType dtype = at::kDouble;
  // Why that dtype, unless it was given or recorded.
  std::string assumption;
  // The median error, with any factor taken out.
  double typical_error = 0;
  // The most that rounding explains of that. It does not follow from the errors, so no fault can widen it.
  double typical_limit = 0;
  bool is_all_off = false;
  // The error that nine tensors in ten stay below.
  double high_error = 0;
  // The limit for any tensor, however large the others' errors are.
  double widest_limit = 0;
  // The model's convolutions, and the same if it has batch norm, or group norm and ReLU.
  double convolutions = 0;
  double normed_convolutions = 0;
  // A factor that most parameters share, and that noise cannot explain.
  std::optional<double> common_factor;

  bool guessed_fp32() const { return !assumption.empty() && dtype == at::kFloat; }
  double rounding() const { return rounding_of(dtype); }
  ErrorRange range_for(const Pair& pair) const;
  // The same range's top, for a gradient in which nothing cancels.
  double usual_limit(const Pair& pair) const;
  // A gradient below this norm may be a true zero, as a key's bias has, seen through rounding.
  double negligible_norm(const Pair& pair) const;
  bool is_narrow_norm(const Pair& pair) const;

 private:
  void choose_dtype(const Evidence& evidence);
  void survey_errors(const Evidence& evidence);
  void set_limit(const Evidence& evidence);
  double norm_of_neighbours(const Pair& pair) const;

  double typical_healthy_error_ = 0;
  double typical_size_ = 0;
  std::map<std::string, double> sizes_by_module_;
  double limit_ = 0;
  bool has_choices_ = false;
};

}  // namespace isoshard::parity
