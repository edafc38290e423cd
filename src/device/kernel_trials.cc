#include <ATen/ops/full.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include <cmath>
#include <random>

#include "device/fold.h"
#include "device/norm.h"
#include "device/segments.h"
#include "isoshard/adamw.h"
#include "isoshard/device_kernels.h"
#include "isoshard/fingerprint.h"

namespace isoshard {
namespace {

// Makes tensors without touching torch's generators. A trial's are made when it first runs.
class MadeUp {
 public:
  MadeUp(c10::Device device, std::int64_t elements) : device_(device), elements_(elements) {}

  // Of either sign and many sizes, with a zero and a subnormal among them.
  at::Tensor values(at::ScalarType dtype, std::int64_t times = 1) {
    constexpr std::int64_t kPeriod = 10007;
    std::vector<float> period{0, 1e-41F};
    while (std::ssize(period) < kPeriod) {
      const auto significand = static_cast<float>(static_cast<std::int32_t>(random_()));
      period.push_back(std::ldexp(significand, static_cast<int>(random_() % 16) - 43));
    }
    const std::int64_t count = times * elements_;
    return at::tensor(period, at::kFloat).to(dtype).to(device_).repeat(count / kPeriod + 1).narrow(0, 0, count);
  }

  at::Tensor scalar(double value, at::ScalarType dtype) const {
    return at::full({}, value, at::TensorOptions(dtype).device(device_));
  }

 private:
  c10::Device device_;
  std::int64_t elements_;
  std::mt19937 random_{1};
};

using Results = std::vector<at::Tensor>;
using TrialRun = std::function<Results()>;

constexpr int kTrialRanks = 8;

TrialRun casting(MadeUp made) {
  const Cast cast{made.values(at::kFloat), made.values(at::kBFloat16)};
  return [=] {
    cast_all({cast});
    return Results{cast.to};
  };
}

TrialRun comparing(MadeUp made) {
  const at::Tensor from = made.values(at::kFloat);
  const at::Tensor cast = from.to(at::kBFloat16);
  const at::Tensor other = cast.narrow(0, 0, 999).clone();
  other.narrow(0, 998, 1).fill_(1e6);
  return [=, flags = Results{made.scalar(1, at::kBool), made.scalar(1, at::kBool)}] {
    compare_casts({{from, cast}}, flags[0]);
    compare_casts({{from.narrow(0, 0, 999), other}}, flags[1]);
    return flags;
  };
}

TrialRun unpacking(MadeUp made) {
  const at::Tensor parcels = made.values(at::kBFloat16, 2);
  // A matrix that the ranks divide evenly, and a vector whose pieces are not aligned.
  const Layout layout({{kTrialRanks, aligned(parcels.numel() / kTrialRanks)}, {3 * kTrialRanks - 1, 2}}, kTrialRanks);
  const auto room = [&](std::size_t index) {
    return at::zeros({layout.in_whole(index).size}, parcels.options().dtype(at::kByte));
  };
  return [=, parameters = Results{room(0), room(1)}] {
    unpack(layout.packing({.is_padded = true}).segments, parcels, parameters);
    return parameters;
  };
}

TrialRun folding(MadeUp made) {
  const at::Tensor total = made.values(at::kFloat);
  const std::int64_t bytes = 2 * total.numel();
  const auto starts = std::make_shared<std::vector<std::int64_t>>();
  for (int rank = 0; rank < kTrialRanks; ++rank) starts->push_back(rank * aligned(bytes));
  const at::Tensor parcels = made.values(at::kBFloat16, kTrialRanks + 1);
  const FoldJob job{{TermRun(parcels, starts, 0, kTrialRanks, {0, bytes}, at::kBFloat16)}, total, total};
  return [=] {
    fold_all({job}, {.divisor = 3});
    return Results{total};
  };
}

TrialRun measuring(MadeUp made) {
  return [gradient = made.values(at::kFloat)] {
    PowerSum sum;
    sum.add({gradient});
    const QueuedNorm result = sum.queue_norm(/*max_norm=*/1);
    return Results{result.norm, result.scale, result.narrow_norm};
  };
}

TrialRun scaling(MadeUp made) {
  return [gradient = made.values(at::kFloat), factor = made.scalar(-0.999, at::kDouble)] {
    scale_all({gradient}, factor);
    return Results{gradient};
  };
}

TrialRun updating(MadeUp made) {
  const AdamWTensors t{made.values(at::kFloat), made.values(at::kFloat), made.scalar(6, at::kFloat),
                       made.values(at::kFloat), made.values(at::kFloat).abs()};
  return [t, scale = made.scalar(0.3, at::kDouble)] {
    adamw_step({t}, {.further_scale = scale});
    return Results{t.parameter, t.step, t.mean, t.mean_square};
  };
}

TrialRun fingerprinting(MadeUp made) {
  const at::Tensor term = made.values(at::kBFloat16);
  const std::vector<TensorPart> parts{{.values = term, .divisor = 3},
                                      {made.values(at::kFloat).narrow(0, 0, 999).view({27, 37}), {1, 2}, {40, 50}}};
  return [=] { return Results{additive_fingerprints(parts, term.device()).bitwise_and(0xffffffff)}; };
}

}  // namespace

std::vector<KernelTrial> kernel_trials(c10::Device device, std::int64_t elements) {
  elements = std::max<std::int64_t>(elements, 1024);
  const auto trial = [&](const char* name, std::int64_t bytes_an_element, TrialRun (*prepare)(MadeUp)) {
    return KernelTrial{name, bytes_an_element * elements, [=, run = std::make_shared<TrialRun>()] {
                         if (!*run) *run = prepare({device, elements});
                         return (*run)();
                       }};
  };
  return {trial("cast", 6, casting),     trial("compare", 6, comparing),
          trial("unpack", 4, unpacking), trial("fold", 2 * kTrialRanks + 8, folding),
          trial("norm", 4, measuring),   trial("scale", 8, scaling),
          trial("AdamW", 28, updating),  trial("fingerprint", 2, fingerprinting)};
}

}  // namespace isoshard
