// AdamW with clipping, in one pass, and the counting of steps for a run that the CPU takes no part in.
#pragma once

#include "kernels/cuda/packs.h"

namespace isoshard::kernels::cuda {

// A number as the sum of two doubles, which has twice the precision.
struct Pair {
  double high;
  double low;
};

inline Pair product(Pair a, Pair b) {
  const double high = a.high * b.high;
  const double low = multiply_add(a.high, b.high, -high) + (a.high * b.low + a.low * b.high);
  const double sum = high + low;
  return {sum, low - (sum - high)};
}

// CUDA's `pow` may be two units off, where the CPU's is all but correctly rounded. So is this.
inline double power_of(double base, float step) {
  Pair power{1, 0};
  Pair square{base, 0};
  for (auto rest = static_cast<unsigned long long>(step); rest != 0; rest /= 2) {
    if (rest % 2 != 0) power = product(power, square);
    square = product(square, square);
  }
  return power.high;
}

inline void run(const CountStep::Head& head, const CountStep::Row* row, Place place) {
  if (place.thread != 0) return;
  const void* given = head.learning_rate_on_device;
  const double rate =
      given == nullptr ? head.learning_rate : (head.rate_is_double ? read<double>(given) : read<float>(given));
  const float step = read<float>(row->step) + 1;
  write(row->step, step);
  write(&row->factors->decay, static_cast<float>(1 - rate * head.weight_decay));
  write(&row->factors->root_correction, static_cast<float>(1 / square_root(1 - power_of(head.beta2, step))));
  write(&row->factors->step_size, static_cast<float>(rate / (1 - power_of(head.beta1, step))));
}

template <int kCount>
inline void adam(const Adam::Row& row, const AdamFactors& factors, Span<kCount> span) {
  const auto fetched_gradient = fetch(row.gradient, row.gradient_format, span);
  const auto fetched_mean = fetch(row.mean, row.state_format, span);
  const auto fetched_square = fetch(row.mean_square, row.state_format, span);
  const auto fetched_parameter = fetch(row.parameter, row.parameter_format, span);

  Pack<kCount> gradient = widen(fetched_gradient);
  gradient.for_each([&](float& g, int /*lane*/) { g *= factors.gradient_scale; });
  gradient = rounded_to(gradient, row.gradient_format);
  Pack<kCount> mean = widen(fetched_mean);
  Pack<kCount> square = widen(fetched_square);
  gradient.for_each([&](float g, int lane) { advance_moments(g, mean.lanes[lane], square.lanes[lane], factors); });
  store(mean, row.mean, row.state_format, span);
  store(square, row.mean_square, row.state_format, span);

  if (row.largest_mean_square != nullptr) {
    const Pack<kCount> largest = widen(fetch(row.largest_mean_square, row.state_format, span));
    square.for_each([&](float& x, int lane) { x = largest.lanes[lane] > x ? largest.lanes[lane] : x; });
    store(square, row.largest_mean_square, row.state_format, span);
  }

  Pack<kCount> parameter = widen(fetched_parameter);
  parameter.for_each(
      [&](float& x, int lane) { x = updated(x, mean.lanes[lane], square_root(square.lanes[lane]), factors); });
  store(parameter, row.parameter, row.parameter_format, span);
}

inline void run(const Adam::Head& head, const Adam::Row* row, Place place) {
  AdamFactors factors = head.factors;
  const double further_scale = head.further_scale != nullptr ? read<double>(head.further_scale) : 1;
  factors.gradient_scale = static_cast<float>(head.gradient_scale * further_scale);
  factors.root_correction = row->root_correction;
  factors.step_size = row->step_size;
  if (head.step_factors != nullptr) {
    const auto counted = read<StepFactors>(head.step_factors + row->step_number);
    factors.decay = counted.decay;
    factors.root_correction = counted.root_correction;
    factors.step_size = counted.step_size;
  }
  const unsigned addresses =
      address_bits(row->parameter, row->gradient, row->mean, row->mean_square, row->largest_mean_square);
  for_each_span(row->count, kBlockElements, place, addresses, [&](auto span) { adam(*row, factors, span); });
}

}  // namespace isoshard::kernels::cuda
