#include <algorithm>
#include <cmath>
#include <random>

#include "device/formats.h"
#include "device/sums.h"
#include "kernel_test.h"
#include "kernels/exact_sum.h"

namespace isoshard::kernels {
namespace {

using Limits = std::numeric_limits<double>;

double exact_sum_of(const std::vector<double>& terms) {
  ExactSum sum;
  for (const double term : terms) sum.add(term);
  return sum.value();
}

TEST(ExactSum, NothingIsLostBetweenLargeTerms) {
  EXPECT_EQ(exact_sum_of({1e308, 1e308, Limits::denorm_min(), -1e308, -1e308}), Limits::denorm_min());
  EXPECT_EQ(exact_sum_of({-1e100, -3.5, 1e100}), -3.5);
  EXPECT_EQ(exact_sum_of({}), 0);
}

TEST(ExactSum, TheResultIsRoundedOnceToNearestEven) {
  EXPECT_EQ(exact_sum_of({1, 0x1p-53}), 1);
  EXPECT_EQ(exact_sum_of({1, 0x1p-53, 0x1p-900}), 1 + 0x1p-52);
  EXPECT_EQ(exact_sum_of({1 + 0x1p-52, 0x1p-53}), 1 + 0x1p-51);
  EXPECT_EQ(exact_sum_of({-1, -0x1p-53, 0x1p-900}), -1);
}

TEST(ExactSum, InfinitiesAndNanBehaveAsInPlainAddition) {
  EXPECT_EQ(exact_sum_of({1, Limits::infinity()}), Limits::infinity());
  EXPECT_EQ(exact_sum_of({1e308, 1e308}), Limits::infinity());
  EXPECT_TRUE(std::isnan(exact_sum_of({Limits::infinity(), -Limits::infinity()})));
}

TEST(ExactSum, TermsAndTensorsAgreeWithIntegerArithmetic) {
  std::mt19937_64 random(1);
  for (int trial = 0; trial < 200; ++trial) {
    const int scale = static_cast<int>(random() % 1800) - 950;
    __int128 expected = 0;
    std::vector<double> terms(100);
    for (double& term : terms) {
      const auto significand = static_cast<std::int64_t>(random()) >> 11;
      const int shift = static_cast<int>(random() % 60);
      expected += static_cast<__int128>(significand) << shift;
      term = std::ldexp(static_cast<double>(significand), scale + shift);
    }
    TensorSum from_tensor;
    from_tensor.add(std::vector{at::tensor(terms, at::kDouble)});
    EXPECT_EQ(exact_sum_of(terms), std::ldexp(static_cast<double>(expected), scale));
    EXPECT_EQ(from_tensor.total().value(), std::ldexp(static_cast<double>(expected), scale));
  }
}

class TrainingKernels : public KernelTest {};

TEST_P(TrainingKernels, ABlockSumIsExactWheneverItSaysSo) {
  int exact = 0;
  for (int trial = 0; trial < 600; ++trial) {
    const std::int64_t count = trial % 3 == 0 ? kBlock : at::randint(1, kBlock, {}).item<std::int64_t>();
    const bool squares = trial % 2 == 0;
    const int top = at::randint(-140, 125, {}).item<int>();
    const at::Tensor exponents = at::randint(top - trial % 110, top + 1, {count}, at::kDouble);
    const at::Tensor values = ((at::rand({count}, at::kDouble) + 1) * at::randn({count}).sign() * exponents.exp2())
                                  .to(kDtypes[trial % 5 % 3]);
    const BlockSum sum = kernels().sum_block(input_from(values, 0), count, squares);
    EXPECT_EQ(sum.largest, values.abs().max().item<float>());
    if (!sum.is_exact) continue;
    ++exact;
    const at::Tensor terms = squares ? values.to(at::kDouble).square() : values.to(at::kDouble).abs();
    std::vector<double> difference(terms.const_data_ptr<double>(), terms.const_data_ptr<double>() + count);
    for (const double part : sum.parts) difference.push_back(-part);
    EXPECT_EQ(exact_sum_of(difference), 0) << "in trial " << trial;
  }
  EXPECT_GT(exact, 300);
}

TEST_P(TrainingKernels, ScalingMatchesATenInFp32) {
  for (const auto length : kLengths) {
    for (const auto dtype : kDtypes) {
      const at::Tensor values = awkward_values(length, dtype);
      const at::Tensor expected = (values.to(at::kFloat) * 0.3F).to(dtype);
      kernels().scale(output_from(values, 0), 0.3F, length);
      EXPECT_TRUE(same_bits(values, expected));
    }
  }
}

TEST_P(TrainingKernels, AdamMatchesOneScalarOperationAtATime) {
  for (const auto length : kLengths) {
    for (const auto dtype : kDtypes) {
      const at::Tensor gradient = awkward_values(length, dtype);
      const at::Tensor state = at::rand({4, length}).to(dtype);
      const at::Tensor expected = state.to(at::kFloat, /*non_blocking=*/false, /*copy=*/true);
      auto rows = expected.accessor<float, 2>();
      for (std::int64_t i = 0; i < length; ++i) {
        const float g = -gradient[i].item<float>();
        rows[1][i] += (g - rows[1][i]) * 0.1F;
        rows[2][i] = rows[2][i] * 0.99F + g * 0.01F * g;
        rows[3][i] = std::max(rows[2][i], rows[3][i]);
        rows[0][i] = rows[0][i] * 0.999F - rows[1][i] * 0.02F / (std::sqrt(rows[3][i]) * 1.7F + 1e-8F);
      }
      kernels().adam({output_from(state[0], 0),
                      input_from(gradient, 0),
                      output_from(state[1], 0),
                      output_from(state[2], 0),
                      output_from(state[3], 0),
                      {-1, 0.999F, 0.1F, 0.99F, 0.01F, 1.7F, 1e-8F, 0.02F}},
                     length);
      EXPECT_TRUE(same_bits(state, expected.to(dtype)));
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Variants, TrainingKernels, every_variant(), variant_name);

}  // namespace
}  // namespace isoshard::kernels
