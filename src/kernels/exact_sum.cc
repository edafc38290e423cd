#include "kernels/exact_sum.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace isoshard::kernels {
namespace {

using Wide = unsigned __int128;

constexpr std::int32_t kAdditionsBetweenCarries = 1 << 29;

}  // namespace

void ExactSum::add(double term) {
  if (!std::isfinite(term)) {
    not_finite_ += term;
    return;
  }
  const auto bits = std::bit_cast<std::uint64_t>(term);
  const int exponent = static_cast<int>((bits >> 52) & 0x7ff);
  const std::uint64_t significand = (bits & ((1ULL << 52) - 1)) | (exponent > 0 ? 1ULL << 52 : 0);
  const int position = std::max(exponent - 1, 0);
  const Wide shifted = static_cast<Wide>(significand) << (position % kDigitBits);
  for (int digit = 0; digit < 3; ++digit) {
    const auto part = static_cast<std::int64_t>(shifted >> (digit * kDigitBits)) & kDigitMask;
    digits_[position / kDigitBits + digit] += term < 0 ? -part : part;
  }
  if (++additions_ >= kAdditionsBetweenCarries) carry();
}

void ExactSum::add(const ExactSum& other) {
  for (std::size_t digit = 0; digit < digits_.size(); ++digit) digits_[digit] += other.digits_.at(digit);
  not_finite_ += other.not_finite_;
  carry();
}

std::vector<std::int64_t> ExactSum::integers() const {
  ExactSum carried = *this;
  carried.carry();
  carried.digits_.push_back(not_finite_ > 0 || std::isnan(not_finite_) ? 1 : 0);
  carried.digits_.push_back(not_finite_ < 0 || std::isnan(not_finite_) ? 1 : 0);
  return carried.digits_;
}

ExactSum ExactSum::from_integers(const std::vector<std::int64_t>& integers) {
  ExactSum sum;
  const std::size_t digits = sum.digits_.size();
  const bool is_up = integers.at(digits) > 0;
  const bool is_down = integers.at(digits + 1) > 0;
  sum.not_finite_ = is_up && is_down ? NAN : is_up ? INFINITY : is_down ? -INFINITY : 0;
  std::copy_n(integers.begin(), digits, sum.digits_.begin());
  sum.carry();
  return sum;
}

// Afterwards every digit is in [0, 2^32) but the last, which has the sign.
void ExactSum::carry() {
  for (std::size_t digit = 0; digit + 1 < digits_.size(); ++digit) {
    digits_[digit + 1] += digits_[digit] >> kDigitBits;
    digits_[digit] &= kDigitMask;
  }
  additions_ = 0;
}

double ExactSum::value() const {
  if (not_finite_ != 0) return not_finite_;
  ExactSum magnitude = *this;
  std::vector<std::int64_t>& digits = magnitude.digits_;
  magnitude.carry();
  const bool is_negative = digits.back() < 0;
  if (is_negative) {
    for (std::int64_t& digit : digits) digit = -digit;
    magnitude.carry();
  }

  // The top three digits hold more than a double does. One more bit says whether anything lies below them.
  int lowest = static_cast<int>(digits.size()) - 3;
  while (lowest > 0 && digits[lowest + 2] == 0) --lowest;
  Wide top = 0;
  for (int digit = lowest + 2; digit >= lowest; --digit) top = (top << kDigitBits) | digits[digit];
  if (std::any_of(digits.begin(), digits.begin() + lowest, [](std::int64_t digit) { return digit != 0; })) top |= 1;
  const double rounded = std::ldexp(static_cast<double>(top), lowest * kDigitBits + kLowestExponent);
  return is_negative ? -rounded : rounded;
}

}  // namespace isoshard::kernels
