// On the simulator, the CUDA kernels' text and the ATen path must both give the bits of the CPU's kernels.
#include <cmath>

#include "../../simulator/timeline.h"
#include "../kernel_test.h"
#include "device/adam.h"
#include "device/bytes.h"
#include "device/fold.h"
#include "device/launcher.h"
#include "device/norm.h"
#include "device/segments.h"
#include "isoshard/device_kernels.h"

// Torch keeps its registries until the process ends.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" const char* __asan_default_options() { return "detect_leaks=0"; }

namespace isoshard::kernels {
namespace {

const c10::Device kSimulated(simulator::kType, 0);
const std::vector<std::int64_t> kSizes{0, 1, 7, 8, 9, 255, 2049, 8192, 8195, 33001};

// A copy that starts `shift` elements into its memory and ends with it, so that any overrun is caught.
at::Tensor on_device(const at::Tensor& values, std::int64_t shift = 0) {
  if (!values.defined()) return values;
  const at::Tensor memory = at::empty({shift + values.numel()}, values.options().device(kSimulated));
  return memory.narrow(0, shift, values.numel()).view(values.sizes()).copy_(values);
}

std::int64_t any_below(std::int64_t end) { return at::randint(end, {}).item<std::int64_t>(); }
std::int64_t any_shift() { return any_below(2) * any_below(9); }
at::ScalarType any_dtype() { return kDtypes[any_below(3)]; }

// The parameter says whether our own kernels are used.
class OnAccelerator : public testing::TestWithParam<bool> {
 protected:
  void SetUp() override {
    at::manual_seed(1);
    ASSERT_EQ(why_no_kernels(kSimulated), "");
    if (!GetParam()) choice_.emplace(nullptr);
  }
  void TearDown() override { EXPECT_EQ(simulator::timeline().take_report().races, ""); }

  // Also that the host never waits.
  static void expect_launches(std::int64_t count, const std::function<void()>& work) {
    const std::int64_t before = count_launches();
    EXPECT_EQ(simulator::timeline().take_report().races, "");
    work();
    EXPECT_EQ(count_launches() - before, GetParam() ? count : 0);
    const simulator::Report report = simulator::timeline().take_report();
    EXPECT_EQ(report.host_waits, 0);
    EXPECT_EQ(report.races, "");
  }

 private:
  std::optional<KernelChoice> choice_;
};

TEST_P(OnAccelerator, AUnitOfAnyDtypesIsCastInOneLaunch) {
  std::vector<Cast> expected;
  std::vector<Cast> actual;
  const auto add = [&](const at::Tensor& from, at::ScalarType dtype) {
    expected.push_back({from, at::zeros(from.sizes(), dtype)});
    actual.push_back({on_device(from, any_shift()), on_device(expected.back().to, any_shift())});
  };
  for (const auto size : kSizes) {
    for (const auto from : kDtypes) {
      for (const auto to : kDtypes) add(awkward_values(size, from), to);
    }
    add(at::randint(100, {size}, at::kByte), at::kByte);
  }
  const at::Tensor every_half = at::arange(-32768, 32768, at::kShort);
  add(every_half.view(at::kHalf), at::kFloat);
  add(every_half.view(at::kBFloat16), at::kHalf);
  cast_all(expected);
  expect_launches(1, [&] { cast_all(actual); });
  for (std::size_t index = 0; index < actual.size(); ++index)
    EXPECT_TRUE(same_bits(actual[index].to.cpu(), expected[index].to));
}

TEST_P(OnAccelerator, ComparingCastsTakesOneLaunchAndFindsAnyElementThatChanged) {
  std::vector<Cast> casts;
  for (const auto size : kSizes) {
    for (const auto to : kDtypes) {
      casts.push_back({on_device(awkward_values(size, any_dtype()), any_shift()), on_device(at::zeros({size}, to))});
    }
  }
  cast_all(casts);
  const at::Tensor is_equal = on_device(at::ones({}, at::kBool));
  compare_casts(casts, is_equal);
  ASSERT_TRUE(is_equal.item<bool>());
  if (GetParam()) expect_launches(1, [&] { compare_casts(casts, is_equal); });
  for (const Cast& cast : casts) {
    if (cast.to.numel() == 0) continue;
    const at::Tensor element = cast.to.narrow(0, any_below(cast.to.numel()), 1);
    element.fill_(element.item<double>() == 3 ? 4 : 3);
    compare_casts({cast}, is_equal.fill_(true));
    EXPECT_FALSE(is_equal.item<bool>());
  }
}

TEST_P(OnAccelerator, RowsBeyondOneTableTakeAnotherLaunch) {
  const at::Tensor values = awkward_values(3000, at::kFloat);
  const at::Tensor from = on_device(values);
  const at::Tensor to = on_device(at::zeros({3000}, at::kBFloat16));
  std::vector<Cast> casts;
  for (std::int64_t first = 0; first < 3000; first += 3)
    casts.push_back({from.narrow(0, first, 3), to.narrow(0, first, 3)});
  expect_launches(2, [&] { cast_all(casts); });
  EXPECT_TRUE(same_bits(to.cpu(), values.to(at::kBFloat16)));
}

TEST_P(OnAccelerator, PackingAndUnpackingPutEachOwnersRowsInItsParcel) {
  for (int trial = 0; trial < 24; ++trial) {
    const int ranks = std::array{2, 3, 8, 64}[trial % 4];
    const bool divides = trial % 3 == 0;
    std::vector<Extent> extents{{ranks, 40000 / (ranks < 8 ? 1 : 50)}};
    for (int index = 0; index < 5; ++index)
      extents.push_back({divides ? 2 * ranks : any_below(3 * ranks), 1 + any_below(70)});
    const Layout layout(extents, ranks);
    const Packing& packing =
        layout.packing(trial < 12 ? Packing::Style{.is_padded = true} : Packing::Style{.without = ranks / 2});
    std::vector<at::Tensor> whole;
    std::vector<at::Tensor> sources;
    std::vector<at::Tensor> targets;
    for (const Extent& extent : extents) {
      whole.push_back(at::randint(1, 256, {extent.rows * extent.row_bytes}, at::kByte));
      sources.push_back(on_device(whole.back(), any_shift()));
      targets.push_back(on_device(at::zeros_like(whole.back()), any_shift()));
    }
    const at::Tensor parcels = on_device(at::zeros({c10::sum_integers(packing.parcel_bytes)}, at::kByte));
    expect_launches(1, [&] { pack(packing.segments, sources, parcels); });
    expect_launches(1, [&] { unpack(packing.segments, parcels, targets); });

    const at::Tensor packed = parcels.cpu();
    for (std::size_t index = 0; index < extents.size(); ++index) {
      const at::Tensor unpacked = targets[index].cpu();
      for (std::int64_t owner = 0, start = 0; owner < ranks; start += packing.parcel_bytes[owner++]) {
        const Rows rows = owned_rows(extents[index].rows, owner, ranks);
        const ByteRange piece{rows.first * extents[index].row_bytes, rows.count * extents[index].row_bytes};
        if (packing.parcel_bytes[owner] == 0) {
          EXPECT_FALSE(view_bytes(unpacked, piece).any().item<bool>());
          continue;
        }
        const ByteRange in_parcel{start + layout.pieces_in_parcel(owner)[index].offset, piece.size};
        ASSERT_TRUE(view_bytes(packed, in_parcel).equal(view_bytes(whole[index], piece))) << "in trial " << trial;
        ASSERT_TRUE(view_bytes(unpacked, piece).equal(view_bytes(whole[index], piece))) << "in trial " << trial;
      }
    }
  }
}

TEST_P(OnAccelerator, AUnitIsFoldedInOneLaunchWhateverTheNumberOfTerms) {
  for (const FoldRule& rule : {FoldRule{}, {3}, {1, at::kBFloat16}, {7, at::kHalf}, {3, {}, true}}) {
    std::vector<FoldJob> expected;
    std::vector<FoldJob> actual;
    for (const auto size : kSizes) {
      FoldJob& ours = actual.emplace_back();
      FoldJob& theirs = expected.emplace_back();
      for (std::int64_t runs = 1 + any_below(3); runs > 0; --runs) {
        const int terms = size == 255 && runs == 1 ? 513 : 1 + static_cast<int>(any_below(4));
        const std::int64_t stride = any_below(2) == 0 ? size : aligned(size, 8);
        const at::ScalarType dtype = any_dtype();
        // A sum of hundreds of awkward values would be NaN, in any order.
        const at::Tensor parcels =
            terms > 4 ? at::randn({terms * stride}).to(dtype) : awkward_values(terms * stride, dtype);
        const auto starts = std::make_shared<std::vector<std::int64_t>>();
        for (int term = 0; term < terms; ++term) starts->push_back(term * stride * parcels.element_size());
        const ByteRange piece{0, size * parcels.element_size()};
        theirs.terms.emplace_back(parcels, starts, 0, terms, piece, dtype);
        ours.terms.emplace_back(on_device(parcels, any_shift()), starts, 0, terms, piece, dtype);
      }
      theirs.total = awkward_values(size, any_dtype());
      ours.total = on_device(theirs.total, any_shift());
      const std::int64_t previous = any_below(3);
      theirs.previous = previous == 0 ? at::Tensor() : previous == 1 ? theirs.total : awkward_values(size, any_dtype());
      ours.previous = previous == 1 ? ours.total : on_device(theirs.previous, any_shift());
    }
    fold_all(expected, rule);
    expect_launches(1, [&] { fold_all(actual, rule); });
    for (std::size_t index = 0; index < actual.size(); ++index) {
      EXPECT_TRUE(same_bits(actual[index].total.cpu(), expected[index].total));
    }
  }
}

TEST_P(OnAccelerator, TheNormIsTheCpusOverAnySpreadOfSizes) {
  for (int trial = 0; trial < 90; ++trial) {
    const double power = std::array{2.0, 1.0, static_cast<double>(INFINITY)}[trial % 3];
    const std::int64_t top = any_below(275) - 148;
    const std::int64_t spread = std::array{1, 12, 50, 280}[trial % 4];
    PowerSum expected(power);
    PowerSum actual(power);
    std::vector<at::Tensor> tensors;
    for (int index = 0; index < 3; ++index) {
      const std::int64_t size = trial < 6 ? 70001 : kSizes[1 + any_below(8)];
      const at::Tensor exponents = at::randint(top - spread, top, {size}, at::kDouble);
      at::Tensor values =
          ((at::rand({size}, at::kDouble) + 1) * at::randn({size}).sign() * exponents.exp2()).to(kDtypes[trial % 2]);
      if (trial >= 72) values = awkward_values(size, any_dtype());
      if (trial >= 78) values = values.nan_to_num(0, INFINITY, trial >= 84 ? 0 : -INFINITY);
      expected.add({values});
      // Some may be offloaded.
      index == 0 && trial % 5 == 0 ? actual.add({values}) : tensors.push_back(on_device(values, any_shift()));
    }
    QueuedNorm ours;
    expect_launches(2, [&] {
      actual.add(tensors);
      ours = actual.queue_norm(0.7);
    });
    const QueuedNorm theirs = expected.queue_norm(0.7);
    EXPECT_TRUE(same_bits(ours.norm.cpu(), theirs.norm)) << "in trial " << trial;
    EXPECT_TRUE(same_bits(ours.scale.cpu(), theirs.scale));
    EXPECT_TRUE(same_bits(ours.narrow_norm.cpu(), theirs.narrow_norm));
  }
}

TEST_P(OnAccelerator, ABlockOfTheLargestTermsThatAWindowTakesOverflowsNothing) {
  const at::Tensor values = at::full({1 << 15}, std::nextafter(512.F, 0.F));
  values.narrow(0, 0, 2048).fill_(1);  // Each thread's first terms place its window.
  PowerSum sum;
  sum.add({on_device(values)});
  const long double term = std::nextafter(512.F, 0.F);
  EXPECT_EQ(sum.queue_norm(1).norm.item<double>(), std::sqrt(static_cast<double>(2048 + 30720 * term * term)));
}

TEST_P(OnAccelerator, ASumIsRoundedOnceToNearestEvenAndCarriesRunThrough) {
  const double tiny = std::numeric_limits<double>::denorm_min();
  const double largest = std::numeric_limits<double>::max();
  const std::vector<std::pair<std::vector<double>, double>> cases{
      {{0}, 0},
      {{tiny, tiny}, 2 * tiny},
      {{1, 0x1p-53}, 1},
      {{1, 0x1p-53, 0x1p-900}, 1 + 0x1p-52},
      {{1 + 0x1p-52, 0x1p-53}, 1 + 0x1p-51},
      {{1 - 0x1p-53, 0x1p-53 - 0x1p-106, 0x1p-106 - 0x1p-159, 0x1p-159 - 0x1p-212, 0x1p-212, 0x1p-52, 0x1p-53},
       1 + 0x1p-51},
      {{largest, 1}, largest},
      {{largest, largest}, INFINITY}};
  for (const auto& [terms, total] : cases) {
    PowerSum sum(1);
    sum.add({on_device(at::tensor(terms, at::kDouble))});
    EXPECT_EQ(sum.queue_norm(1).norm.item<double>(), total);
  }
}

TEST_P(OnAccelerator, ASumOfSignedTermsIsExact) {
  const at::Tensor terms = at::randn({5000}, at::kDouble) * at::randint(-1070, 1020, {5000}, at::kDouble).exp2();
  TensorSum sum;
  sum.add(std::vector{on_device(terms), on_device(at::tensor({-3e-320})), on_device(-terms.flip(0))});
  EXPECT_EQ(sum.total().value(), -3e-320);
  sum.add(std::vector{on_device(at::tensor({-INFINITY}))});
  EXPECT_EQ(sum.total().value(), -INFINITY);
  sum.add(std::vector{on_device(at::tensor({NAN}))});
  EXPECT_TRUE(std::isnan(sum.total().value()));
}

TEST_P(OnAccelerator, GradientsAreScaledInOneLaunch) {
  for (const double number : {0.3, 1.0, static_cast<double>(NAN)}) {
    std::vector<at::Tensor> expected;
    std::vector<at::Tensor> actual;
    for (const auto size : kSizes) {
      expected.push_back(awkward_values(size, any_dtype()));
      actual.push_back(on_device(expected.back(), any_shift()));
    }
    const at::Tensor factor = on_device(at::scalar_tensor(number, at::kDouble));
    scale_all(expected, factor.cpu());
    expect_launches(1, [&] { scale_all(actual, factor); });
    for (std::size_t index = 0; index < actual.size(); ++index)
      EXPECT_TRUE(same_bits(actual[index].cpu(), expected[index]));
  }
}

TEST_P(OnAccelerator, AGroupIsUpdatedInOneLaunchAndOneMoreCountsItsStepsOnTheDevice) {
  for (int trial = 0; trial < 8; ++trial) {
    const bool amsgrad = trial % 2 == 0;
    const bool counts_on_device = trial >= 4;
    std::vector<AdamWTensors> expected;
    std::vector<AdamWTensors> actual;
    for (const auto size : kSizes) {
      const at::ScalarType dtype = trial % 4 < 2 ? at::kFloat : any_dtype();
      const auto square = [&] { return awkward_values(size, dtype).abs().nan_to_num(); };
      const AdamWTensors& t = expected.emplace_back(AdamWTensors{
          awkward_values(size, dtype), awkward_values(size, any_dtype()), at::scalar_tensor(any_below(2) * 700),
          awkward_values(size, dtype), square(), amsgrad ? square() : at::Tensor()});
      const std::int64_t shift = any_shift();
      actual.push_back({on_device(t.parameter, shift), on_device(t.gradient),
                        counts_on_device ? on_device(t.step) : t.step.clone(), on_device(t.mean),
                        on_device(t.mean_square), on_device(t.largest_mean_square)});
    }
    AdamWOptions options{.learning_rate = 0.0625, .maximize = trial % 3 == 0, .gradient_scale = 0.3};
    adamw_step(expected, options);
    options.further_scale = on_device(at::scalar_tensor(std::exchange(options.gradient_scale, 1), at::kDouble));
    if (trial >= 6) {
      options.learning_rate_tensor =
          on_device(at::scalar_tensor(std::exchange(options.learning_rate, 0), trial == 6 ? at::kFloat : at::kDouble));
    }
    expect_launches(counts_on_device ? 2 : 1, [&] { adamw_step(actual, options); });
    for (std::size_t index = 0; index < actual.size(); ++index) {
      for (const auto member :
           {&AdamWTensors::parameter, &AdamWTensors::step, &AdamWTensors::mean, &AdamWTensors::mean_square}) {
        EXPECT_TRUE(same_bits((actual[index].*member).cpu(), expected[index].*member)) << "in trial " << trial;
      }
      if (amsgrad) {
        EXPECT_TRUE(same_bits(actual[index].largest_mean_square.cpu(), expected[index].largest_mean_square));
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Paths, OnAccelerator, testing::Bool(),
                         [](const auto& path) { return path.param ? "kernels" : "aten"; });

TEST(CountStep, GivesTheHostsFactorsAtEveryStepUntilTheyStopChanging) {
  constexpr std::int64_t kSteps = 20000;
  for (const auto& [beta1, beta2] : {std::pair(0.9, 0.999), {0.95, 0.98}, {0.0, 0.95}}) {
    const at::Tensor steps = on_device(at::arange(kSteps, at::kFloat));
    const at::Tensor factors = on_device(at::zeros({kSteps, 3}));
    Launches<cuda::CountStep> launches(kSimulated, {3e-4, nullptr, false, beta1, beta2, 0.1});
    ASSERT_TRUE(launches);
    for (std::int64_t index = 0; index < kSteps; ++index) {
      launches.add(cuda::CountStep::Row{steps.mutable_data_ptr<float>() + index,
                                        static_cast<cuda::StepFactors*>(factors.mutable_data_ptr()) + index},
                   1);
    }
    launches.launch();
    std::vector<float> expected;
    for (double step = 1; step <= kSteps; ++step) {
      for (const double factor :
           {1 - 3e-4 * 0.1, 1 / std::sqrt(1 - std::pow(beta2, step)), 3e-4 / (1 - std::pow(beta1, step))}) {
        expected.push_back(static_cast<float>(factor));
      }
    }
    EXPECT_TRUE(same_bits(factors.cpu().flatten(), at::tensor(expected)));
  }
}

}  // namespace
}  // namespace isoshard::kernels
