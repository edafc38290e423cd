// A sum of doubles with no rounding until it is read, so no order of additions can change it.
// It is one fixed-point number, wide enough for every double.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/formats.h"

namespace isoshard::kernels {

class ExactSum {
 public:
  void add(double term);
  void add(const ExactSum& other);

  // Rounded to the nearest double, ties to even.
  double value() const;

  // As formats.h describes them. Those of up to 2^31 sums, added element by element, are those of their total.
  std::vector<std::int64_t> integers() const;
  static ExactSum from_integers(const std::vector<std::int64_t>& integers);

 private:
  void carry();

  // The spare bits of each digit put off carrying.
  std::vector<std::int64_t> digits_ = std::vector<std::int64_t>(kDigits);
  std::int32_t additions_ = 0;
  double not_finite_ = 0;  // Infinities and NaN, whose sum does not depend on order either.
};

}  // namespace isoshard::kernels
