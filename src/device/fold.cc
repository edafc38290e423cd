#include "device/fold.h"

#include <ATen/ops/_foreach_add.h>
#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/full.h>

#include <algorithm>
#include <cstring>

#include "device/bytes.h"
#include "device/launcher.h"
#include "isoshard/error.h"
#include "kernels/cpu/kernels.h"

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

  // The sum takes the memory of one term of each, which is little only if they are small or many.
  bool takes(const FoldJob& job) {
    constexpr int kFewestTerms = 8;
    constexpr std::int64_t kFewElements = 1 << 18;
    if (job.terms.size() != terms_.size() || job.total.scalar_type() != jobs_.front().first->total.scalar_type())
      return false;
    std::vector<TermRun> longer = terms_;
    int terms = 0;
    for (std::size_t run = 0; run < longer.size(); ++run) {
      if (!longer[run].absorb(job.terms[run]) || longer[run].elements() != longer.front().elements()) return false;
      terms += longer[run].count();
    }
    if (terms < kFewestTerms && longer.front().elements() > kFewElements) return false;
    terms_ = std::move(longer);
    jobs_.emplace_back(&job, terms_.front().elements() - job.total.numel());
    return true;
  }

  void fold(const FoldRule& rule) const {
    const at::Tensor& total = jobs_.front().first->total;
    at::ScalarType wide = widened(total.scalar_type());
    for (const TermRun& run : terms_) wide = c10::promoteTypes(wide, run.dtype());
    const bool divides_terms = rule.divisor != 1 && rule.divides_each_term;
    const bool divides_sum = rule.divisor != 1 && !divides_terms;

    const c10::Device device = total.device();
    // Given a plain number, CUDA would multiply by its rounded reciprocal.
    const at::Tensor divisor =
        rule.divisor == 1 ? at::Tensor() : at::full({}, rule.divisor, at::TensorOptions(wide).device(device));
    at::Tensor sum = fetched_to(device, terms_.front().term(0)).to(wide, /*non_blocking=*/false, /*copy=*/true);
    if (divides_terms) sum.div_(divisor);
    if (!divides_sum) add_previous(sum);
    for (const TermRun& run : terms_) {
      for (int index = &run == &terms_.front() ? 1 : 0; index < run.count(); ++index) {
        const at::Tensor term = fetched_to(device, run.term(index));
        sum.add_(divides_terms ? term.to(wide).div(divisor) : term);
      }
    }
    if (divides_sum) {
      sum.div_(divisor);
      add_previous(sum);
    }
    if (rule.reduce_dtype && !sum.is_complex()) sum = sum.to(*rule.reduce_dtype);
    std::vector<Cast> results;
    for (const auto& [job, place] : jobs_) results.push_back({sum.narrow(0, place, job->total.numel()), job->total});
    cast_all(results);
  }

 private:
  void add_previous(const at::Tensor& sum) const {
    std::vector<at::Tensor> parts;
    std::vector<at::Tensor> previous;
    for (const auto& [job, place] : jobs_) {
      if (!job->previous.defined()) continue;
      parts.push_back(sum.narrow(0, place, job->total.numel()));
      previous.push_back(fetched_to(sum.device(), job->previous));
    }
    if (!parts.empty()) at::_foreach_add_(parts, previous);
  }

  std::vector<TermRun> terms_;
  std::vector<std::pair<const FoldJob*, std::int64_t>> jobs_;  // Each with its first element.
};

bool job_suits_kernels(const FoldJob& job) {
  return suits_kernels(job.total) && (!job.previous.defined() || suits_kernels(job.previous)) &&
         std::ranges::all_of(job.terms, [](auto& run) { return run.device().is_cpu() && has_format(run.dtype()); });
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
                             .total = output_from(job.total, first),
                             .divides_each_term = rule.divides_each_term},
                            count);
  });
}

bool job_suits_kernels_on(c10::Device device, const FoldJob& job) {
  const auto suits = [&](const TermRun& run) {
    return run.device() == device && has_format(run.dtype()) && run.is_evenly_spaced();
  };
  return suits_kernels_on(device, job.total) && (!job.previous.defined() || suits_kernels_on(device, job.previous)) &&
         job.terms.size() <= Launches<cuda::Fold>::Table::kCapacity && std::ranges::all_of(job.terms, suits);
}

cuda::Fold::Head kernel_head_for(const FoldJob& job, const FoldRule& rule) {
  int terms = 0;
  for (const TermRun& run : job.terms) terms += run.count();
  // Among many ranks a shard is short, and large blocks would leave much of the GPU idle.
  const int block_elements = terms >= 8 ? cuda::kBlockElements / 4 : cuda::kBlockElements;
  cuda::Fold::Head head{1, format_of(rule.reduce_dtype.value_or(at::kFloat)), block_elements};
  (rule.divides_each_term ? head.term_divisor : head.divisor) = static_cast<float>(rule.divisor);
  return head;
}

c10::SmallVector<cuda::Fold::Row, 4> kernel_rows_for(const FoldJob& job) {
  const kernels::Output total = output_from(job.total, 0);
  const kernels::Input previous = job.previous.defined() ? input_from(job.previous, 0) : kernels::Input{};
  c10::SmallVector<cuda::Fold::Row, 4> rows;
  for (const TermRun& run : job.terms) {
    run.address_of(run.count() - 1);  // It checks the bounds.
    rows.push_back({total.data, previous.data, job.total.numel(), run.address_of(0), run.stride(), run.count(),
                    &run != &job.terms.back(), total.format, previous.format, format_of(run.dtype())});
  }
  return rows;
}

// The totals lie on one device.
void fold_in_place(const std::vector<FoldJob>& jobs, const FoldRule& rule) {
  const cuda::Fold::Head head = kernel_head_for(jobs.front(), rule);
  Launches<cuda::Fold> launches(jobs.front().total.device(), head);
  std::vector<FoldBatch> batches;
  for (const FoldJob& job : jobs) {
    if (job.total.numel() == 0) continue;
    if (job_suits_kernels(job)) {
      fold_with_kernels(job, rule);
    } else if (launches && job_suits_kernels_on(launches.device(), job)) {
      launches.add(kernel_rows_for(job), cuda::blocks_for(job.total.numel(), head.block_elements));
    } else if (batches.empty() || !batches.back().takes(job)) {
      batches.emplace_back(job);
    }
  }
  launches.launch();
  for (const FoldBatch& batch : batches) batch.fold(rule);
}

// Under offload, the totals and what is already there lie on the CPU.
void fold_for_cpu(const std::vector<FoldJob>& jobs, const FoldRule& rule, c10::Device device) {
  std::vector<FoldJob> staged = jobs;
  for (FoldJob& job : staged) {
    for (TermRun& run : job.terms) {
      if (run.device() != device && run.count() == 1) run = fetched_to(device, run.term(0));
    }
    const bool is_in_place = job.previous.is_same(job.total);
    if (job.previous.defined()) job.previous = fetched_to(device, job.previous);
    job.total = is_in_place ? job.previous : allocate(job.total.sizes(), job.total.scalar_type(), device);
  }
  fold_in_place(staged, rule);
  for (std::size_t index = 0; index < jobs.size(); ++index) queue_copy(staged[index].total, jobs[index].total);
}

// Returns false if the kernel cannot do it.
bool add_cast(Launches<cuda::Copy>& launches, const at::Tensor& from, const at::Tensor& to) {
  const bool casts = from.scalar_type() != to.scalar_type();
  const auto suits = casts ? suits_kernels_on : is_plain_on;
  if (!launches || !suits(launches.device(), from) || !suits(launches.device(), to)) return false;
  const auto count = static_cast<cuda::Count>(casts ? from.numel() : from.nbytes());
  launches.add(
      cuda::Copy::Row{static_cast<const char*>(from.const_data_ptr()), static_cast<char*>(to.mutable_data_ptr()), count,
                      0, 0, casts, format_of(from.scalar_type()), format_of(to.scalar_type())},
      cuda::blocks_for(count, casts ? cuda::kBlockElements : cuda::Copy::kBlockBytes));
  return true;
}

}  // namespace

at::Tensor fetched_to(c10::Device device, const at::Tensor& tensor) {
  return tensor.device() == device ? tensor : tensor.to(device, /*non_blocking=*/tensor.is_cpu());
}

void queue_copy(const at::Tensor& from, const at::Tensor& to) {
  if (from.device() == to.device()) {
    to.copy_(from);
  } else {
    // A conversion on the way would be made on the CPU, after a wait.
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
  if (casts.empty()) return;
  Launches<cuda::Copy> launches(casts.front().to.device(), {});
  std::vector<at::Tensor> sources;
  std::vector<at::Tensor> targets;
  for (const auto& [from, to] : casts) {
    if (to.is_cpu() || from.device() != to.device() || to.device() != launches.device()) {
      cast_into(from, to);
      continue;
    }
    require_same_count(from.numel(), to);
    if (add_cast(launches, from, to)) continue;
    sources.push_back(from);
    targets.push_back(to.view(from.sizes()));
  }
  launches.launch();
  if (!targets.empty()) at::_foreach_copy_(targets, sources);
}

void compare_casts(const std::vector<Cast>& casts, const at::Tensor& is_equal) {
  const c10::Device device = is_equal.device();
  Launches<cuda::CompareCast> launches(device, {static_cast<unsigned char*>(is_equal.mutable_data_ptr())});
  for (const auto& [from, to] : casts) {
    require_same_count(from.numel(), to);
    if (launches && suits_kernels_on(device, from) && suits_kernels_on(device, to)) {
      launches.add(cuda::CompareCast::Row{input_from(from, 0), input_from(to, 0), to.numel()},
                   cuda::blocks_for(to.numel()));
    } else {
      const at::Tensor cast = allocate(to.sizes(), to.scalar_type(), device);
      cast_all({{from.variable_data(), cast}});
      is_equal.logical_and_(bits_of(cast).eq(bits_of(to)).all());
    }
  }
  launches.launch();
}

at::ScalarType widened(at::ScalarType dtype) { return c10::promoteTypes(dtype, at::kFloat); }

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
  if (jobs.empty()) return;
  for (const FoldJob& job : jobs) {
    for (const TermRun& run : job.terms) require_same_count(run.elements(), job.total);
    if (job.previous.defined()) require_same_count(job.previous.numel(), job.total);
  }
  const c10::Device device = jobs.front().terms.back().device();
  jobs.front().total.is_cpu() && !device.is_cpu() ? fold_for_cpu(jobs, rule, device) : fold_in_place(jobs, rule);
}

}  // namespace isoshard
