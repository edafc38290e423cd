#include "device/fold.h"

#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/full.h>

#include <algorithm>
#include <cstring>

#include "device/bytes.h"
#include "device/formats.h"
#include "isoshard/error.h"
#include "kernels/cpu/dispatch.h"

namespace isoshard {
namespace {

// The kernels trust their counts, so a mistake here would read or write past the end of a tensor.
void require_same_count(std::int64_t elements, const at::Tensor& output) {
  if (elements == output.numel()) return;
  throw Error("a tensor of ", elements, " elements was about to be written to one of ", output.numel(),
              ". A parameter or its gradient has changed shape; change it between steps.");
}

// Parameters that lie side by side in the parcels are added up as one, padding and all.
class FoldBatch {
 public:
  explicit FoldBatch(const FoldJob& first) : terms_(first.terms), jobs_{{&first, 0}} {}

  // The sum takes the memory of one term of each, which only among many terms is little.
  bool takes(const FoldJob& job) {
    constexpr int kFewestTerms = 8;
    if (job.terms.size() != terms_.size() || job.total.scalar_type() != jobs_.front().first->total.scalar_type())
      return false;
    std::vector<TermRun> longer = terms_;
    int terms = 0;
    for (std::size_t run = 0; run < longer.size(); ++run) {
      if (!longer[run].absorb(job.terms[run]) || longer[run].elements() != longer.front().elements()) return false;
      terms += longer[run].count();
    }
    if (terms < kFewestTerms) return false;
    terms_ = std::move(longer);
    jobs_.emplace_back(&job, terms_.front().elements() - job.total.numel());
    return true;
  }

  void fold(const FoldRule& rule) const {
    const at::Tensor& total = jobs_.front().first->total;
    at::ScalarType wide = widened(total.scalar_type());
    for (const TermRun& run : terms_) wide = c10::promoteTypes(wide, run.dtype());
    const bool divides = rule.divisor != 1;

    // Under offload, `total` and what is already there are on the CPU.
    const c10::Device device = (total.is_cpu() ? terms_.back().term(0) : total).device();
    at::Tensor sum = fetched_to(device, terms_.front().term(0)).to(wide, /*non_blocking=*/false, /*copy=*/true);
    if (!divides) add_previous(sum);
    for (const TermRun& run : terms_) {
      for (int index = &run == &terms_.front() ? 1 : 0; index < run.count(); ++index) {
        sum.add_(fetched_to(device, run.term(index)));
      }
    }
    if (divides) {
      // Given a plain number, CUDA would multiply by its rounded reciprocal.
      sum.div_(at::full({}, rule.divisor, sum.options()));
      add_previous(sum);
    }
    if (rule.reduce_dtype && !sum.is_complex()) sum = sum.to(*rule.reduce_dtype);
    for (const auto& [job, place] : jobs_) queue_copy(sum.narrow(0, place, job->total.numel()), job->total);
  }

 private:
  void add_previous(const at::Tensor& sum) const {
    for (const auto& [job, place] : jobs_) {
      if (job->previous.defined())
        sum.narrow(0, place, job->total.numel()).add_(fetched_to(sum.device(), job->previous));
    }
  }

  std::vector<TermRun> terms_;
  std::vector<std::pair<const FoldJob*, std::int64_t>> jobs_;  // Each with its first element.
};

bool job_suits_kernels(const FoldJob& job) {
  return suits_kernels(job.total) && (!job.previous.defined() || suits_kernels(job.previous)) &&
         std::all_of(job.terms.begin(), job.terms.end(),
                     [](auto& run) { return run.is_on_cpu() && has_format(run.dtype()); });
}

void fold_with_kernels(const FoldJob& job, const FoldRule& rule) {
  for_each_chunk(job.total.numel(), [&](std::int64_t first, std::size_t count) {
    c10::SmallVector<kernels::Input, 16> inputs;
    for (const TermRun& run : job.terms) {
      for (int index = 0; index < run.count(); ++index) {
        inputs.push_back({run.address_of(index) + first * c10::elementSize(run.dtype()), format_of(run.dtype())});
      }
    }
    kernels::fastest().fold({.terms = inputs.data(),
                             .term_count = inputs.size(),
                             .previous = job.previous.defined() ? input_from(job.previous, first) : kernels::Input{},
                             .divisor = static_cast<float>(rule.divisor),
                             .rounding = format_of(rule.reduce_dtype.value_or(at::kFloat)),
                             .total = output_from(job.total, first)},
                            count);
  });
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
  require_same_count(from.numel(), to);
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

void cast_all(const std::vector<Cast>& casts) {
  std::vector<at::Tensor> sources;
  std::vector<at::Tensor> targets;
  for (const auto& [from, to] : casts) {
    if (to.is_cpu() || from.device() != to.device()) {
      cast_into(from, to);
      continue;
    }
    require_same_count(from.numel(), to);
    sources.push_back(from);
    targets.push_back(to.view(from.sizes()));
  }
  if (!targets.empty()) at::_foreach_copy_(targets, sources);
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

at::Tensor TermRun::term(int index) const { return view_bytes(memory_, range_of(index), dtype_); }

const char* TermRun::address_of(int index) const {
  require_within(memory_, range_of(index));
  return static_cast<const char*>(memory_.const_data_ptr()) + range_of(index).offset;
}

bool TermRun::absorb(const TermRun& next) {
  const auto parcels = [](const TermRun& run) { return std::tie(run.starts_, run.first_, run.count_, run.dtype_); };
  const bool follows = starts_ && memory_.is_same(next.memory_) && parcels(*this) == parcels(next) &&
                       next.piece_.offset == aligned(piece_.end());
  if (follows) piece_.size = next.piece_.end() - piece_.offset;
  return follows;
}

void fold_all(const std::vector<FoldJob>& jobs, const FoldRule& rule) {
  std::vector<FoldBatch> batches;
  for (const FoldJob& job : jobs) {
    for (const TermRun& run : job.terms) require_same_count(run.elements(), job.total);
    if (job.previous.defined()) require_same_count(job.previous.numel(), job.total);
    if (job.total.numel() == 0) continue;
    if (job_suits_kernels(job)) {
      fold_with_kernels(job, rule);
    } else if (batches.empty() || !batches.back().takes(job)) {
      batches.emplace_back(job);
    }
  }
  for (const FoldBatch& batch : batches) batch.fold(rule);
}

void fold_into(const std::vector<at::Tensor>& terms, const at::Tensor& previous, const FoldRule& rule,
               const at::Tensor& total) {
  fold_all({{{terms.begin(), terms.end()}, previous, total}}, rule);
}

}  // namespace isoshard
