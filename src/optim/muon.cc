#include "isoshard/muon.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/cat.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/StringUtil.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <set>
#include <utility>
#include <vector>

#include "device/bytes.h"
#include "device/fold.h"
#include "device/formats.h"
#include "isoshard/error.h"
#include "isoshard/rows.h"

namespace isoshard {
namespace {

struct MatrixJob {
  std::size_t parameter = 0;
  std::int64_t index = 0;  // In its stack.
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  int holder = -1;  // A rank that has all of it already, if it lies in one shard.
  int owner = -1;
};

// The multiplications of one Newton-Schulz iteration.
double cost_of(const MatrixJob& job) {
  const auto narrow = static_cast<double>(std::min(job.rows, job.columns));
  return narrow * narrow * (2 * static_cast<double>(std::max(job.rows, job.columns)) + narrow);
}

// Each goes to the rank with the least so far, unless its holder has room for it.
void choose_owners(std::vector<MatrixJob>& batch, int ranks) {
  std::vector<double> loads(ranks);
  std::set<std::pair<double, int>> by_load;
  for (int rank = 0; rank < ranks; ++rank) by_load.emplace(0, rank);
  double total = 0;
  for (const MatrixJob& job : batch) total += cost_of(job);
  for (MatrixJob& job : batch) {
    const auto [least, idlest] = *by_load.begin();
    const double fair_share = std::max(total / ranks, least + cost_of(job));
    job.owner = job.holder >= 0 && loads[job.holder] + cost_of(job) <= fair_share ? job.holder : idlest;
    by_load.erase({loads[job.owner], job.owner});
    by_load.emplace(loads[job.owner] += cost_of(job), job.owner);
  }
}

// Shares whole matrices out among ranks, so that each has about as much to compute. It sets the owners, and cuts the
// jobs into batches of about `elements_a_rank` for each rank. All ranks get one answer.
std::vector<std::vector<MatrixJob>> share_out(std::vector<MatrixJob> jobs, int ranks, std::int64_t elements_a_rank) {
  std::stable_sort(jobs.begin(), jobs.end(), [](auto& a, auto& b) { return cost_of(a) > cost_of(b); });
  std::vector<std::vector<MatrixJob>> batches;
  std::int64_t elements = 0;
  for (const MatrixJob& job : jobs) {
    // Neighbours cost about the same, so a batch with a multiple of the ranks leaves none idle.
    if (batches.empty() || (elements >= elements_a_rank * ranks && std::ssize(batches.back()) % ranks == 0)) {
      batches.emplace_back();
      elements = 0;
    }
    batches.back().push_back(job);
    elements += job.rows * job.columns;
  }
  for (std::vector<MatrixJob>& batch : batches) choose_owners(batch, ranks);
  return batches;
}

// Bounds a batch's buffers. Smaller batches would mean more waits for the slowest owner.
constexpr std::int64_t kMuonElementsARank = 16 << 20;
constexpr const char* kMuonPurpose = "Muon's step";

at::Tensor orthogonalised(const at::Tensor& matrix, const MuonOptions& options) {
  const bool is_tall = matrix.size(0) > matrix.size(1);
  at::Tensor x = is_tall ? matrix.t() : matrix;
  x = x.div(x.norm().clamp_min(options.epsilon));
  const auto [a, b, c] = options.coefficients;
  for (int iteration = 0; iteration < options.iterations; ++iteration) {
    const at::Tensor gram = x.mm(x.t());
    x = at::addmm(x, at::addmm(gram, gram, gram, b, c), x, a);
  }
  return (is_tall ? x.t() : x).contiguous();
}

// Each product and the sum are rounded by themselves. A fused operator may round a shard's tail in another way.
at::Tensor weighted_sum(const at::Tensor& first, double first_weight, const at::Tensor& second, double second_weight,
                        at::ScalarType dtype) {
  return first.to(dtype).mul(first_weight).add_(second.to(dtype).mul(second_weight));
}

double scaled_learning_rate(const MatrixJob& job, const MuonOptions& options) {
  const auto rows = static_cast<double>(job.rows);
  const auto columns = static_cast<double>(job.columns);
  if (options.scaling == MuonScaling::MatchAdamW)
    return options.learning_rate * 0.2 * std::sqrt(std::max(rows, columns));
  const double ratio = rows / columns;
  return options.learning_rate * std::sqrt(options.scaling == MuonScaling::Original ? std::max(1.0, ratio) : ratio);
}

// Which part of one matrix each shard has.
class MatrixCut {
 public:
  MatrixCut(const MuonTensors& tensors, const MatrixJob& job)
      : tensors_(tensors), job_(job), dim_(tensors.shard_dim + 2 - std::ssize(tensors.shape)) {}

  int shards() const { return tensors_.shards; }
  std::int64_t dim() const { return std::max<std::int64_t>(dim_, 0); }

  // Along `dim`.
  Rows part_of(int rank) const {
    const Rows owned = rows_of(rank);
    if (dim_ >= 0) return owned;
    return {0, job_.index >= owned.first && job_.index < owned.first + owned.count ? job_.rows : 0};
  }

  // For a rank that has a part.
  at::Tensor part_in(const at::Tensor& shard, int rank) const {
    if (shard.dim() == 2) return shard;
    return shard.select(0, dim_ >= 0 ? job_.index : job_.index - rows_of(rank).first);
  }

  at::Tensor room_for(int rank, c10::Device device) const {
    const std::int64_t count = part_of(rank).count;
    return allocate({dim() == 0 ? count : job_.rows, dim() == 0 ? job_.columns : count}, at::kBFloat16, device);
  }

 private:
  Rows rows_of(int rank) const { return owned_rows(tensors_.shape[tensors_.shard_dim], rank % shards(), shards()); }

  const MuonTensors& tensors_;
  const MatrixJob& job_;
  std::int64_t dim_;  // -1 if the stack is cut, and not its matrices.
};

// One batch of matrices: to their owners, and back.
class MuonBatch {
 public:
  MuonBatch(const Engine& engine, const std::vector<MuonTensors>& tensors, const std::vector<MatrixJob>& jobs,
            c10::Device device)
      : engine_(engine), tensors_(tensors), jobs_(jobs), device_(device), rank_(engine.rank()) {}

  void run(const std::string& plan) {
    for (const MatrixJob& job : jobs_) start_gathering(job);
    deliver(plan);
    for (const MatrixJob& job : jobs_) start_returning(job);
    deliver(plan);
    auto update = updates_.begin();
    for (const MatrixJob& job : jobs_) {
      if (cut_of(job).part_of(rank_).count > 0) apply(job, *update++);
    }
  }

 private:
  MatrixCut cut_of(const MatrixJob& job) const { return {tensors_[job.parameter], job}; }

  void deliver(const std::string& plan) {
    if (engine_.ranks() > 1)
      engine_.deliver(kMuonPurpose, plan, std::exchange(sent_, {}), std::exchange(received_, {}));
  }

  // Moves the momentum on, and gives this rank's part of what is to be orthogonalised.
  at::Tensor direction_of(const MatrixJob& job) const {
    const MuonTensors& tensors = tensors_[job.parameter];
    const at::Tensor gradient = cut_of(job).part_in(tensors.gradient, rank_);
    const at::Tensor momentum = cut_of(job).part_in(tensors.momentum, rank_);
    const double kept = tensors.options.momentum;
    const at::ScalarType dtype = widened(c10::promoteTypes(gradient.scalar_type(), momentum.scalar_type()));
    momentum.copy_(weighted_sum(momentum, kept, gradient, 1 - kept, dtype));
    const at::Tensor direction =
        tensors.options.nesterov ? weighted_sum(momentum, kept, gradient, 1 - kept, dtype) : momentum;
    return cut_of(job).room_for(rank_, device_).copy_(direction);
  }

  // An owner gets the parts from its own replica.
  void start_gathering(const MatrixJob& job) {
    const MatrixCut cut = cut_of(job);
    const int first = job.owner / cut.shards() * cut.shards();
    const at::Tensor own = cut.part_of(rank_).count > 0 ? direction_of(job) : at::Tensor();
    if (job.owner != rank_) {
      if (own.defined() && rank_ >= first && rank_ < first + cut.shards()) sent_.push_back({job.owner, own});
      return;
    }
    std::vector<at::Tensor>& parts = parts_.emplace_back();
    for (int rank = first; rank < first + cut.shards(); ++rank) {
      if (cut.part_of(rank).count == 0) continue;
      parts.push_back(rank == rank_ ? own : received_.emplace_back(Delivery{rank, cut.room_for(rank, device_)}).tensor);
    }
  }

  // It returns them to every replica.
  void start_returning(const MatrixJob& job) {
    const MatrixCut cut = cut_of(job);
    if (job.owner != rank_) {
      if (cut.part_of(rank_).count == 0) return;
      received_.push_back({job.owner, updates_.emplace_back(cut.room_for(rank_, device_))});
      return;
    }
    const at::Tensor whole = orthogonalised(at::cat(parts_.front(), cut.dim()), tensors_[job.parameter].options);
    parts_.pop_front();
    for (int rank = 0; rank < engine_.ranks(); ++rank) {
      const auto [first, count] = cut.part_of(rank);
      if (count == 0) continue;
      const at::Tensor part = whole.narrow(cut.dim(), first, count);
      rank == rank_ ? updates_.push_back(part) : sent_.push_back({rank, part.contiguous()});
    }
  }

  void apply(const MatrixJob& job, const at::Tensor& update) const {
    const MuonOptions& options = tensors_[job.parameter].options;
    const at::Tensor values = cut_of(job).part_in(tensors_[job.parameter].parameter, rank_);
    values.copy_(weighted_sum(values, 1 - options.learning_rate * options.weight_decay, update.to(values.device()),
                              -scaled_learning_rate(job, options), widened(values.scalar_type())));
  }

  const Engine& engine_;
  const std::vector<MuonTensors>& tensors_;
  const std::vector<MatrixJob>& jobs_;
  c10::Device device_;
  int rank_;
  std::vector<Delivery> sent_;
  std::vector<Delivery> received_;
  std::deque<std::vector<at::Tensor>> parts_;  // Of the matrices that this rank owns.
  std::vector<at::Tensor> updates_;            // Of those that it has a part of.
};

void require_fit_for_muon(const MuonTensors& tensors, const Engine& engine) {
  std::vector<std::int64_t> shape = tensors.shape;
  if (shape.size() < 2 || shape.size() > 3 || tensors.shard_dim < 0 || tensors.shard_dim >= std::ssize(shape) ||
      tensors.shards < 1 || engine.ranks() % tensors.shards != 0) {
    throw Error("Muon cannot take shape ", at::IntArrayRef(shape), " in ", tensors.shards, " shards along dimension ",
                tensors.shard_dim,
                ". Give it matrices or stacks of them, in a number of shards that divides the ranks.");
  }
  shape[tensors.shard_dim] = owned_rows(shape[tensors.shard_dim], engine.rank() % tensors.shards, tensors.shards).count;
  for (const at::Tensor& tensor : {tensors.parameter, tensors.gradient, tensors.momentum}) {
    if (tensor.defined() && tensor.sizes() == at::IntArrayRef(shape) && tensor.is_floating_point() &&
        tensor.layout() == at::kStrided && !is_subclass(tensor) && tensor.device() == tensors.parameter.device()) {
      continue;
    }
    throw Error("Muon needs this rank's parameter, gradient and momentum as plain, real, dense tensors of shape ",
                at::IntArrayRef(shape), " on one device. Give this parameter to another optimizer.");
  }
}

std::vector<MatrixJob> matrices_in(const std::vector<MuonTensors>& tensors) {
  std::vector<MatrixJob> jobs;
  for (std::size_t parameter = 0; parameter < tensors.size(); ++parameter) {
    const MuonTensors& each = tensors[parameter];
    const std::int64_t count = each.shape.size() == 3 ? each.shape.front() : 1;
    const bool is_stack_cut = each.shape.size() == 3 && each.shard_dim == 0 && each.shards > 1;
    for (std::int64_t index = 0; index < count; ++index) {
      MatrixJob job{parameter, index, each.shape[each.shape.size() - 2], each.shape.back()};
      if (is_stack_cut) job.holder = static_cast<int>(index / owned_rows(count, 0, each.shards).count);
      if (job.rows * job.columns > 0) jobs.push_back(job);
    }
  }
  return jobs;
}

}  // namespace

void muon_step(const Engine& engine, const std::vector<MuonTensors>& tensors) {
  const at::NoGradGuard no_grad;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  engine.together(kMuonPurpose, [&] {
    for (const MuonTensors& each : tensors) require_fit_for_muon(each, engine);
  });
  std::string plan = c10::str(tensors.size(), " parameters with gradients");
  for (const MuonTensors& each : tensors) {
    plan += c10::str(", ", at::IntArrayRef(each.shape), " in ", each.shards, " along ", each.shard_dim);
  }
  // The ranks compare their plans before the first momentum changes.
  if (engine.ranks() > 1) engine.deliver(kMuonPurpose, plan, {}, {});
  for (const std::vector<MatrixJob>& batch : share_out(matrices_in(tensors), engine.ranks(), kMuonElementsARank)) {
    const c10::Device own = tensors[batch.front().parameter].parameter.device();
    MuonBatch(engine, tensors, batch, engine.device().is_cpu() && engine.ranks() == 1 ? own : engine.device())
        .run(plan);
  }
}

}  // namespace isoshard
