// The exact norm, in integers, so that no order of threads, blocks or ranks can change it.
//
// A thread adds its terms in one 128-bit register, which covers a window of binades. A block collects its threads' in
// shared memory, and then adds a few digits to the total. Only a term outside the window costs more than that.
#pragma once

#include "kernels/cuda/packs.h"

namespace isoshard::kernels::cuda {

using Wide = unsigned __int128;

inline constexpr unsigned kInfinityBits = 0x7f800000;

template <bool kSquares>
class ThreadSum {
 public:
  explicit ThreadSum(Scratch* scratch) : scratch_(scratch) {}

  void add(unsigned magnitude) {
    const int field = static_cast<int>(magnitude >> 23);
    const int exponent = field > 0 ? field : 1;
    const unsigned long long significand = magnitude - (static_cast<unsigned>(exponent - 1) << 23);
    if (static_cast<unsigned>(exponent - lowest_) >= kWindow && magnitude != 0) {
      if (magnitude >= kInfinityBits) return atomic_max(&scratch_->largest, magnitude);
      if (exponent < lowest_) return deposit(raised(significand), exponent);
      flush();
      lowest_ = (exponent + kSpare < kHighest ? exponent + kSpare : kHighest) - (kWindow - 1);
    }
    total_ += raised(significand << ((exponent - lowest_) & 63));
  }

  void flush() {
    deposit(total_, lowest_);
    total_ = 0;
  }

 private:
  // A significand of 24 bits, shifted by up to 35 and squared, leaves ten bits for a thread's 128 terms.
  static constexpr int kWindow = 36;
  // Above the term that sets the window, so that a somewhat larger one does not move it again.
  static constexpr int kSpare = 8;
  static constexpr int kHighest = 254;

  static Wide raised(unsigned long long x) { return kSquares ? static_cast<Wide>(x) * x : x; }

  // In half digits, since shared memory has no quick addition of 64 bits.
  void deposit(Wide value, int exponent) const {
    const int position = (kSquares ? 2 : 1) * (exponent - 150) - kLowestExponent;
    for (int half = position / 16, shift = position % 16; value != 0; ++half, value >>= 16 - shift, shift = 0) {
      atomic_add(&scratch_->half_digits[half], (static_cast<unsigned>(value) << shift) & 0xffff);
    }
  }

  Scratch* scratch_;
  Wide total_ = 0;
  int lowest_ = -kWindow;
};

template <typename Body>
inline void for_each_magnitude(const ValuesRow& row, Place place, Body body) {
  for_each_span(row.count, PowerSum::kBlockElements, place, address_bits(row.values.data), [&](auto span) {
    widen(fetch(row.values.data, row.values.format, span)).for_each([&](float x, int /*lane*/) {
      body(as_bits(x) & 0x7fffffff);
    });
  });
}

template <bool kSquares>
inline void add_powers(const ValuesRow& row, Place place) {
  ThreadSum<kSquares> sum(place.scratch);
  for_each_magnitude(row, place, [&](unsigned magnitude) { sum.add(magnitude); });
  sum.flush();
}

// Magnitudes are in the order of their bits, with NaN last.
inline void note_largest(const ValuesRow& row, Place place) {
  unsigned largest = 0;
  for_each_magnitude(row, place, [&](unsigned magnitude) { largest = magnitude > largest ? magnitude : largest; });
  atomic_max(&place.scratch->largest, largest);
}

// A block adds less than 2^34 to a digit, so the integers hold 2^29 blocks over all ranks.
inline void add_to_totals(const PowerSum::Head& head, const Scratch& scratch, int thread) {
  if (head.power == Power::Infinite) {
    const auto bits = __builtin_bit_cast(Count, static_cast<double>(as_float(scratch.largest)));
    if (thread == 0) atomic_max(head.integers, bits & 0x7fffffffffffffff);
    return;
  }
  Count amount = 0;
  if (thread < kDigits) {
    amount = static_cast<Count>(scratch.half_digits[2 * thread]) + (scratch.half_digits[2 * thread + 1] << 16);
    if (thread > 0) amount += scratch.half_digits[2 * thread - 1] >> 16;
  }
  if (thread == kInfiniteUp && scratch.largest >= kInfinityBits) amount = 1;
  if (thread == kInfiniteDown && scratch.largest > kInfinityBits) amount = 1;
  if (amount != 0) atomic_add(head.integers + thread, amount);
}

inline void run(const PowerSum::Head& head, const PowerSum::Row* row, Place place) {
  if (place.phase == 0) {
    if (place.thread < 2 * kDigits) place.scratch->half_digits[place.thread] = 0;
    if (place.thread == 0) place.scratch->largest = 0;
  } else if (place.phase == 2) {
    add_to_totals(head, *place.scratch, place.thread);
  } else if (head.power == Power::Infinite) {
    note_largest(*row, place);
  } else {
    head.power == Power::Two ? add_powers<true>(*row, place) : add_powers<false>(*row, place);
  }
}

inline double power_of_two(int exponent) {
  return __builtin_bit_cast(double, static_cast<Count>(exponent + 1023) << 52);
}

// As `ExactSum::value`, for a sum that is not negative.
inline double rounded_sum(Count* integers) {
  if (integers[kInfiniteUp] > 0) return as_float(integers[kInfiniteDown] > 0 ? 0x7fc00000 : kInfinityBits);
  int top = 2;
  for (int digit = 0; digit + 1 < kDigits; ++digit) {
    integers[digit + 1] += integers[digit] >> kDigitBits;
    integers[digit] &= kDigitMask;
    if (digit >= 2 && integers[digit + 1] != 0) top = digit + 1;
  }
  bool has_more = false;
  for (int digit = 0; digit < top - 2; ++digit) has_more = has_more || integers[digit] != 0;
  // Each half of the top three digits is exact as a double, so their sum is the only rounding.
  const auto high = static_cast<double>(integers[top] << 16 | integers[top - 1] >> 16);
  const auto low = static_cast<double>((integers[top - 1] & 0xffff) << kDigitBits | integers[top - 2]);
  const double sum = high * 0x1p48 + (low + (has_more ? 0.5 : 0));
  const int exponent = (top - 2) * kDigitBits + kLowestExponent;
  return sum * power_of_two(exponent / 2) * power_of_two(exponent - exponent / 2);
}

inline void run(const Norm::Head& head, const Norm::Row* row, Place place) {
  Count* integers = place.scratch->integers;
  const bool takes_maximum = head.power == Power::Infinite;
  if (place.phase == 0 && place.thread < (takes_maximum ? 1 : kSumIntegers)) {
    const Count own = read<Count>(row->integers + place.thread);
    const Count other = head.from_cpu[place.thread];
    integers[place.thread] = takes_maximum ? (own > other ? own : other) : own + other;
  }
  if (place.phase == 0 || place.thread != 0) return;
  const double sum = takes_maximum ? __builtin_bit_cast(double, integers[0]) : rounded_sum(integers);
  const double norm = head.power == Power::Two ? square_root(sum) : sum;
  write(&row->result->norm, norm);
  write(&row->result->scale, clipping_scale(head.max_norm, norm));
  write(&row->result->narrow_norm, static_cast<float>(norm));
}

}  // namespace isoshard::kernels::cuda
