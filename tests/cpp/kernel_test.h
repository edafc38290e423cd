// Runs a test on every kernel variant that this CPU supports, with values that are hard to get right.
#pragma once

#include <ATen/ATen.h>
#include <gtest/gtest.h>

#include <limits>
#include <vector>

#include "kernels/cpu/kernels.h"

namespace isoshard::kernels {

extern const Kernels portable_wide;

class KernelTest : public testing::TestWithParam<const Kernels*> {
 protected:
  void SetUp() override { at::manual_seed(1); }
  static const Kernels& kernels() { return *GetParam(); }
};

inline auto every_variant() {
  std::vector<const Kernels*> variants = supported();
  variants.push_back(&portable_wide);
  return testing::ValuesIn(variants);
}

inline std::string variant_name(const testing::TestParamInfo<const Kernels*>& info) { return info.param->name; }

inline const std::vector<at::ScalarType> kDtypes{at::kFloat, at::kBFloat16, at::kHalf};
inline const std::vector<std::int64_t> kLengths{0, 1, 3, 15, 16, 17, 31, 33, 63, 64, 65, 127, 1000, 4099};

// Ordinary numbers of many sizes, with infinities, NaN, subnormals, zeros and extremes among them.
inline at::Tensor awkward_values(std::int64_t count, at::ScalarType dtype) {
  using Limits = std::numeric_limits<float>;
  const at::Tensor special = at::tensor({0.F, Limits::infinity(), Limits::quiet_NaN(), Limits::denorm_min(), 1e-39F,
                                         Limits::min(), Limits::max(), 6e-8F, 3e-5F, 65504.F, 65520.F});
  const at::Tensor ordinary = at::rand({count}) * at::exp2(at::randint(-12, 12, {count}));
  const at::Tensor chosen = special.index_select(0, at::randint(special.numel(), {count}, at::kLong));
  return (at::where(at::rand({count}) < 0.2, chosen, ordinary) * at::randn({count}).sign()).to(dtype);
}

// NaN payloads aside.
inline testing::AssertionResult same_bits(const at::Tensor& actual, const at::Tensor& expected) {
  if (actual.scalar_type() != expected.scalar_type() || actual.sizes() != expected.sizes()) {
    return testing::AssertionFailure() << "the dtypes or shapes differ";
  }
  const at::Tensor same =
      ((actual == expected) & (actual.signbit() == expected.signbit())) | (actual.isnan() & expected.isnan());
  if (same.all().item<bool>()) return testing::AssertionSuccess();
  const auto first = same.flatten().to(at::kByte).argmin().item<std::int64_t>();
  return testing::AssertionFailure() << "element " << first << " of " << actual.numel() << " is "
                                     << actual.flatten()[first].item<double>() << ", not "
                                     << expected.flatten()[first].item<double>();
}

}  // namespace isoshard::kernels
