#include "isoshard/fingerprint.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/view_as_real.h>
#include <ATen/ops/zeros.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <atomic>

#include "device/bytes.h"
#include "device/launcher.h"
#include "isoshard/error.h"
#include "kernels/arithmetic.h"
#include "kernels/cpu/kernels.h"

namespace isoshard {
namespace {

// Integer sums wrap around, so their order does not matter.
std::uint64_t fingerprint_with_operators(const at::Tensor& dense) {
  constexpr std::int64_t kWordsAtOnce = 1 << 22;
  constexpr std::int64_t kOdd = 0x1e3779b97f4a7c15;
  const at::Tensor words = view_flat(dense, dense.element_size() % 2 == 0 ? at::kShort : at::kByte);
  const at::Tensor sum = at::zeros({}, dense.options().dtype(at::kLong));
  for (std::int64_t first = 0; first < words.numel(); first += kWordsAtOnce) {
    const std::int64_t end = std::min(words.numel(), first + kWordsAtOnce);
    const at::Tensor mixed = at::arange(first, end, sum.options()).mul_(1 << 16).add_(words.slice(0, first, end));
    mixed.mul_(kOdd);
    mixed.bitwise_xor_(mixed.bitwise_right_shift(29)).mul_(kOdd);
    sum.add_(mixed.sum());
  }
  return sum.item<std::int64_t>();
}

// Contiguous values, each `run` of which are neighbours in the whole tensor.
struct IndexedRuns {
  at::Tensor values;
  std::int64_t first_index;
  std::int64_t run;
  std::int64_t run_stride;
  float divisor;
  std::int64_t result;
};

// In a format that the kernels read. Other dtypes pass for fp32, which keeps its bits unless it is divided.
TensorPart in_words(TensorPart part) {
  at::Tensor& values = part.values;
  if (part.whole_shape.empty()) part.whole_shape = values.sizes().vec();
  part.offsets.resize(values.dim());
  if (std::ssize(part.whole_shape) != values.dim()) throw Error("a part must have as many dimensions as its tensor.");
  if (has_format(values.scalar_type()) && is_plain_on(values.device(), values)) return part;
  const auto append_pairs = [&] {
    part.offsets.push_back(0);
    part.whole_shape.push_back(2);
  };
  values = values.detach().resolve_conj().resolve_neg().contiguous();
  if (values.is_complex()) {
    values = at::view_as_real(values);
    append_pairs();
  }
  if (has_format(values.scalar_type())) return part;
  if (part.divisor != 1 && values.scalar_type() == at::kDouble) values = values.div(part.divisor);
  part.divisor = 1;
  if (values.element_size() == 8) {
    values = values.unsqueeze(-1);
    append_pairs();
  } else if (values.element_size() < 4) {
    values = values.view(values.element_size() == 1 ? at::kByte : at::kShort).to(at::kInt);
  }
  values = values.view(at::kFloat);
  return part;
}

void find_runs(const TensorPart& part, std::int64_t result, std::vector<IndexedRuns>& found) {
  constexpr std::int64_t kLongestRun = std::int64_t{1} << 30;
  const at::Tensor& values = part.values;
  std::int64_t first_index = 0;
  std::vector<std::int64_t> cuts;
  for (std::int64_t dim = 0; dim < values.dim(); ++dim) {
    first_index = first_index * part.whole_shape[dim] + part.offsets[dim];
    if (dim > 0 && values.size(dim) != part.whole_shape[dim]) cuts.push_back(dim);
  }
  const auto divisor = static_cast<float>(part.divisor);
  if (cuts.empty()) return found.push_back({values, first_index, kLongestRun, kLongestRun, divisor, result});
  const std::int64_t cut = cuts.back();
  // Runs lie at even steps unless an earlier dimension is cut too, and has others before it.
  for (std::int64_t dim = 0; cuts.size() > 1 && dim < cuts[cuts.size() - 2]; ++dim) {
    if (values.size(dim) == 1) continue;
    for (std::int64_t row = 0; row < values.size(dim); ++row) {
      TensorPart slice = part;
      slice.values = values.narrow(dim, row, 1);
      slice.offsets[dim] += row;
      find_runs(slice, result, found);
    }
    return;
  }
  found.push_back({values, first_index, c10::multiply_integers(values.sizes().slice(cut)),
                   c10::multiply_integers(at::IntArrayRef(part.whole_shape).slice(cut)), divisor, result});
}

std::uint32_t hash_on_cpu(const IndexedRuns& runs) {
  std::atomic<std::uint32_t> sum = 0;
  for_each_chunk(runs.values.numel(), [&](std::int64_t first, std::size_t count) {
    std::uint32_t own = 0;
    for (const std::int64_t end = first + static_cast<std::int64_t>(count); first < end;) {
      const std::int64_t length = std::min(end - first, runs.run - first % runs.run);
      const std::int64_t index = runs.first_index + first / runs.run * runs.run_stride + first % runs.run;
      own += kernels::fastest().hash_elements(input_from(runs.values, first), length, index, runs.divisor);
      first += length;
    }
    sum += own;
  });
  return sum;
}

// `element_hash` in 64-bit integers, since torch has few operators for unsigned ones.
void hash_with_operators(const IndexedRuns& runs, const at::Tensor& total) {
  constexpr std::int64_t kElementsAtOnce = 1 << 22;
  constexpr std::int64_t kWord = 0xffffffff;
  const at::Tensor flat = runs.values.detach().view(-1);
  for (std::int64_t first = 0; first < flat.numel(); first += kElementsAtOnce) {
    at::Tensor values = flat.slice(0, first, first + kElementsAtOnce).to(at::kFloat);
    // CUDA would multiply by the reciprocal of a plain number.
    if (runs.divisor != 1) values = values.div(values.new_full({1}, runs.divisor));
    const at::Tensor places = at::arange(first, first + values.numel(), total.options());
    const at::Tensor indices = places.div(runs.run, "floor").mul_(runs.run_stride - runs.run).add_(places);
    at::Tensor x = indices.add_(runs.first_index).mul_(std::int64_t{kernels::kIndexStep});
    x.bitwise_xor_(values.view(at::kInt)).bitwise_and_(kWord);
    x.bitwise_xor_(x.bitwise_right_shift(16)).mul_(std::int64_t{kernels::kFirstMultiplier}).bitwise_and_(kWord);
    x.bitwise_xor_(x.bitwise_right_shift(15)).mul_(std::int64_t{kernels::kSecondMultiplier}).bitwise_and_(kWord);
    total.add_(x.bitwise_xor_(x.bitwise_right_shift(16)).sum());
  }
}

}  // namespace

std::uint64_t fingerprint_of(const at::Tensor& tensor) {
  const at::Tensor dense = tensor.is_contiguous() ? tensor : tensor.variable_data().contiguous();
  if (!dense.is_cpu()) return fingerprint_with_operators(dense);
  return kernels::fastest().fingerprint(dense.const_data_ptr(), dense.nbytes());
}

at::Tensor additive_fingerprints(const std::vector<TensorPart>& parts, c10::Device device) {
  std::vector<IndexedRuns> all;
  for (std::int64_t index = 0; index < std::ssize(parts); ++index) {
    const at::Tensor& values = parts[index].values;
    if (!values.defined() || values.numel() == 0) continue;
    if (values.device() != device || values.layout() != at::kStrided || is_subclass(values)) {
      throw Error("a tensor on ", values.device(), " cannot be fingerprinted. Give plain, dense ones on ", device, ".");
    }
    find_runs(in_words(parts[index]), index, all);
  }
  at::Tensor totals = at::zeros({std::ssize(parts)}, at::TensorOptions(at::kLong).device(device));
  Launches<cuda::HashElements> launches(device, {});
  for (const IndexedRuns& runs : all) {
    if (device.is_cpu()) {
      totals.mutable_data_ptr<std::int64_t>()[runs.result] += hash_on_cpu(runs);
    } else if (launches) {
      const cuda::HashElements::Row row{input_from(runs.values, 0),
                                        runs.values.numel(),
                                        static_cast<cuda::Count*>(totals.mutable_data_ptr()) + runs.result,
                                        static_cast<unsigned>(runs.first_index),
                                        static_cast<unsigned>(runs.run),
                                        static_cast<unsigned>(runs.run_stride),
                                        runs.divisor};
      launches.add(row, cuda::blocks_for(row.count));
    } else {
      hash_with_operators(runs, totals.select(0, runs.result));
    }
  }
  launches.launch();
  return totals;
}

}  // namespace isoshard
