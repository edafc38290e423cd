#include "device/fold.h"
#include "device/formats.h"
#include "isoshard/error.h"
#include "kernel_test.h"

namespace isoshard::kernels {
namespace {

// Starts off alignment, and has a neighbour on each side that the kernel must not touch.
class Guarded {
 public:
  Guarded(std::int64_t count, at::ScalarType dtype) : memory_(at::full({count + 2}, 7, dtype)) {}

  at::Tensor inside() const { return memory_.slice(0, 1, -1); }
  bool is_intact() const { return memory_[0].item<float>() == 7 && memory_[-1].item<float>() == 7; }

 private:
  at::Tensor memory_;
};

class FoldKernels : public KernelTest {
 protected:
  static void expect_cast_matches(const at::Tensor& from, at::ScalarType dtype) {
    const Guarded to(from.numel(), dtype);
    kernels().cast(input_from(from, 0), output_from(to.inside(), 0), from.numel());
    EXPECT_TRUE(same_bits(to.inside(), from.to(dtype))) << from.scalar_type() << " to " << dtype;
    EXPECT_TRUE(to.is_intact());
  }

  static void expect_fold_matches(std::int64_t length, at::ScalarType dtype, at::ScalarType rounding, float divisor,
                                  bool continues) {
    std::vector<at::Tensor> terms;
    std::vector<Input> inputs;
    for (auto left = at::randint(1, 6, {}).item<int>(); left > 0; --left) {
      terms.push_back(awkward_values(length, kDtypes[at::randint(3, {}).item<int>()]));
      inputs.push_back(input_from(terms.back(), 0));
    }
    const Guarded total(length, dtype);
    const at::Tensor previous = total.inside().copy_(awkward_values(length, dtype)).to(at::kFloat).clone();

    at::Tensor expected = terms.front().to(at::kFloat);
    if (continues && divisor == 1) expected = previous + expected;
    for (std::size_t term = 1; term < terms.size(); ++term) expected = expected + terms[term].to(at::kFloat);
    if (divisor != 1) expected = continues ? previous + expected / divisor : expected / divisor;

    kernels().fold({inputs.data(), inputs.size(), continues ? input_from(total.inside(), 0) : Input{}, divisor,
                    format_of(rounding), output_from(total.inside(), 0)},
                   length);
    EXPECT_TRUE(same_bits(total.inside(), expected.to(rounding).to(dtype)));
    EXPECT_TRUE(total.is_intact());
  }
};

at::Tensor every_value(at::ScalarType dtype) { return at::arange(-32768, 32768, at::kShort).view(dtype); }

TEST_P(FoldKernels, CastsMatchATenAtEveryLength) {
  for (const auto length : kLengths) {
    for (const auto from : kDtypes) {
      for (const auto to : kDtypes) expect_cast_matches(awkward_values(length, from), to);
    }
  }
}

TEST_P(FoldKernels, EverySixteenBitValueCastsAsInATen) {
  for (const auto from : {at::kBFloat16, at::kHalf}) {
    for (const auto to : kDtypes) expect_cast_matches(every_value(from), to);
  }
}

TEST_P(FoldKernels, EveryTieAndItsNeighboursRoundAsInATen) {
  for (const auto dtype : {at::kBFloat16, at::kHalf}) {
    const at::Tensor values = every_value(dtype).to(at::kDouble);
    const at::Tensor ties = ((values + values.roll(1)) / 2).to(at::kFloat);
    for (const int step : {-1, 0, 1}) expect_cast_matches((ties.view(at::kInt) + step).view(at::kFloat), dtype);
    expect_cast_matches(at::randint(INT32_MIN, INT32_MAX, {1 << 20}, at::kInt).view(at::kFloat), dtype);
  }
}

TEST_P(FoldKernels, FoldsMatchALoopOfATenAdditions) {
  for (const auto length : kLengths) {
    for (const auto dtype : kDtypes) {
      for (const auto rounding : kDtypes) {
        for (const float divisor : {1.F, 3.F}) {
          expect_fold_matches(length, dtype, rounding, divisor, false);
          expect_fold_matches(length, dtype, rounding, divisor, true);
        }
      }
    }
  }
}

TEST_P(FoldKernels, ResultsThatBypassTheCacheAreTheSame) {
  const at::Tensor values = at::randn({(1 << 22) + 5});
  const at::Tensor narrow = at::empty_like(values, at::kBFloat16);
  kernels().cast(input_from(values, 0), output_from(narrow, 0), values.numel());
  EXPECT_TRUE(narrow.equal(values.to(at::kBFloat16)));

  const at::Tensor total = at::empty_like(values);
  const std::array terms{input_from(values, 0), input_from(narrow, 0)};
  kernels().fold({.terms = terms.data(), .term_count = terms.size(), .total = output_from(total, 0)}, values.numel());
  EXPECT_TRUE(total.equal(values + narrow));
}

TEST_P(FoldKernels, AFingerprintIsTheSameInEveryVariantAndShowsAnyFlippedBit) {
  for (const std::int64_t length : kLengths) {
    const at::Tensor bytes = at::randint(256, {length}, at::kByte);
    const std::uint64_t before = kernels().fingerprint(bytes.const_data_ptr(), length);
    EXPECT_EQ(before, portable_wide.fingerprint(bytes.const_data_ptr(), length));
    for (std::int64_t place = 0; place < length; ++place) {
      std::uint8_t& byte = bytes.mutable_data_ptr<std::uint8_t>()[place];
      byte ^= 1U << place % 8;
      EXPECT_NE(kernels().fingerprint(bytes.const_data_ptr(), length), before);
      byte ^= 1U << place % 8;
    }
  }
}

TEST_P(FoldKernels, ElementHashesAreTheSameInEveryVariantAndUnderAnyCut) {
  for (const std::int64_t length : kLengths) {
    const at::Tensor values = at::randn({length}).to(at::kBFloat16);
    const at::Tensor quotients = values.to(at::kFloat).div(at::full({length}, 3.0F));
    const auto cut = static_cast<std::uint32_t>(length / 3);
    const std::uint32_t parts = kernels().hash_elements(input_from(values, 0), cut, 0, 3) +
                                kernels().hash_elements(input_from(values, cut), length - cut, cut, 3);
    EXPECT_EQ(parts, portable_wide.hash_elements(input_from(quotients, 0), length, 0, 1));
  }
}

// fp64 takes the operators that an accelerator does.
TEST(Folding, NeighboursInParcelsFoldTogetherAsTheyWouldApart) {
  constexpr int kSenders = 9;
  const at::Tensor parcels = at::randn({kSenders, 24}, at::kDouble);
  const auto starts = std::make_shared<std::vector<std::int64_t>>();
  for (std::int64_t sender = 0; sender < kSenders; ++sender) starts->push_back(sender * 24 * 8);
  for (const double divisor : {1, 3}) {
    std::vector<FoldJob> jobs;
    for (const ByteRange piece : {ByteRange{0, 40}, {64, 64}, {128, 8}}) {
      const at::Tensor total = at::empty({piece.size / 8}, at::kDouble);
      jobs.push_back({{{parcels, starts, 0, 4, piece, at::kDouble}, {parcels, starts, 4, 5, piece, at::kDouble}},
                      piece.offset == 64 ? at::Tensor() : at::randn_like(total),
                      total});
    }
    fold_all(jobs, {divisor});
    for (std::int64_t first = 0; const auto& [terms, previous, total] : jobs) {
      const at::Tensor pieces = parcels.narrow(1, std::exchange(first, first + 8), total.numel());
      at::Tensor sum = previous.defined() && divisor == 1 ? previous + pieces[0] : pieces[0];
      for (int sender = 1; sender < kSenders; ++sender) sum = sum + pieces[sender];
      if (divisor != 1) sum = sum / at::full({}, divisor, at::kDouble);
      EXPECT_TRUE(total.equal(previous.defined() && divisor != 1 ? previous + sum : sum));
    }
  }
}

TEST(Folding, TensorsOfDifferentSizesAreRefused) {
  EXPECT_THROW(fold_all({{.terms = {at::ones({2})}, .previous = {}, .total = at::ones({4})}}, {}), Error);
  EXPECT_THROW(fold_all({{.terms = {at::ones({4})}, .previous = at::ones({2}), .total = at::ones({4})}}, {}), Error);
  EXPECT_THROW(cast_into(at::ones({4}), at::ones({2})), Error);
}

INSTANTIATE_TEST_SUITE_P(Variants, FoldKernels, every_variant(), variant_name);

}  // namespace
}  // namespace isoshard::kernels
