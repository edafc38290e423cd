#include "device/fold.h"

#include <ATen/ops/full.h>

#include <algorithm>
#include <cstring>

#include "device/formats.h"
#include "isoshard/error.h"
#include "kernels/dispatch.h"

namespace isoshard {
namespace {

// The kernels trust their counts, so a mistake here would read or write past the end of a tensor.
void require_same_count(const at::Tensor& input, const at::Tensor& output) {
  if (input.numel() == output.numel()) return;
  throw Error("a tensor of ", input.numel(), " elements was about to be written to one of ", output.numel(),
              ". A parameter or its gradient has changed shape; change it between steps.");
}

void fold_with_operators(const std::vector<at::Tensor>& terms, const at::Tensor& previous, const FoldRule& rule,
                         const at::Tensor& total) {
  at::ScalarType wide = widened(total.scalar_type());
  for (const at::Tensor& term : terms) wide = c10::promoteTypes(wide, term.scalar_type());
  const bool divides = rule.divisor != 1;

  // Under offload, `total` and what is already there are on the CPU.
  const c10::Device device = (total.is_cpu() ? terms.back() : total).device();
  const at::Tensor sum = fetched_to(device, terms.front()).to(wide, /*non_blocking=*/false, /*copy=*/true);
  if (previous.defined() && !divides) sum.add_(fetched_to(device, previous));
  for (std::size_t term = 1; term < terms.size(); ++term) sum.add_(fetched_to(device, terms[term]));
  if (divides) {
    // Given a plain number, CUDA would multiply by its rounded reciprocal.
    sum.div_(at::full({}, rule.divisor, sum.options()));
    if (previous.defined()) sum.add_(fetched_to(device, previous));
  }
  queue_copy(rule.reduce_dtype && !sum.is_complex() ? sum.to(*rule.reduce_dtype) : sum, total);
}

}  // namespace

at::Tensor fetched_to(c10::Device device, const at::Tensor& tensor) {
  return tensor.device() == device ? tensor : tensor.to(device, /*non_blocking=*/tensor.is_cpu());
}

void queue_copy(const at::Tensor& from, const at::Tensor& to) {
  if (from.device() == to.device()) {
    to.copy_(from);
  } else {
    // A conversion on the way would be made on the host, after a wait.
    to.copy_(from.to(to.scalar_type()), /*non_blocking=*/to.is_pinned());
  }
}

void cast_into(const at::Tensor& from, const at::Tensor& to) {
  require_same_count(from, to);
  if (from.numel() == 0) return;
  if (from.is_cpu() && to.is_cpu() && from.is_contiguous() && to.is_contiguous() &&
      from.scalar_type() == to.scalar_type()) {
    for_each_chunk(from.numel(), [&](std::int64_t first, std::size_t count) {
      std::memcpy(output_from(to, first).data, input_from(from, first).data, count * from.itemsize());
    });
  } else if (suits_kernels(from) && suits_kernels(to)) {
    for_each_chunk(from.numel(), [&](std::int64_t first, std::size_t count) {
      kernels::fastest().cast(input_from(from, first), output_from(to, first), count);
    });
  } else {
    to.view(from.sizes()).copy_(from);
  }
}

at::ScalarType widened(at::ScalarType dtype) { return c10::promoteTypes(dtype, at::kFloat); }

void scale_in_place(const at::Tensor& values, double factor) {
  if (suits_kernels(values)) {
    for_each_chunk(values.numel(), [&](std::int64_t first, std::size_t count) {
      kernels::fastest().scale(output_from(values, first), static_cast<float>(factor), count);
    });
    return;
  }
  const at::Tensor wide = values.to(widened(values.scalar_type())).mul_(factor);
  if (!wide.is_same(values)) values.copy_(wide);
}

void fold_into(const std::vector<at::Tensor>& terms, const at::Tensor& previous, const FoldRule& rule,
               const at::Tensor& total) {
  for (const at::Tensor& term : terms) require_same_count(term, total);
  if (previous.defined()) require_same_count(previous, total);
  if (total.numel() == 0) return;
  if (!suits_kernels(total) || !std::all_of(terms.begin(), terms.end(), suits_kernels) ||
      (previous.defined() && !suits_kernels(previous))) {
    fold_with_operators(terms, previous, rule, total);
    return;
  }
  for_each_chunk(total.numel(), [&](std::int64_t first, std::size_t count) {
    std::vector<kernels::Input> inputs;
    inputs.reserve(terms.size());
    for (const at::Tensor& term : terms) inputs.push_back(input_from(term, first));
    kernels::fastest().fold({.terms = inputs.data(),
                             .term_count = inputs.size(),
                             .previous = previous.defined() ? input_from(previous, first) : kernels::Input{},
                             .divisor = static_cast<float>(rule.divisor),
                             .rounding = format_of(rule.reduce_dtype.value_or(at::kFloat)),
                             .total = output_from(total, first)},
                            count);
  });
}

}  // namespace isoshard
