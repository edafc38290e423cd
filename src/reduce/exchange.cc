#include "reduce/exchange.h"

#include <ATen/ops/empty.h>

#include "device/bytes.h"
#include "device/trace.h"

namespace isoshard {

Exchange::Exchange(GroupRef group, const OwnTerms& own, std::shared_ptr<const ExchangePlan> plan, Network& network,
                   SideStream& stream)
    : group_(std::move(group)),
      plan_(std::move(plan)),
      network_(network),
      stream_(stream),
      sums_natively_(network.sums_natively() && network.shards(group_->owners()).reduces() &&
                     network.replicas(group_->owners()).reduces()),
      is_absent_everywhere_(own.is_absent_everywhere),
      grad_dtypes_(plan_->grad_dtypes()) {
  const TraceRange range("exchange", group_->name());
  const c10::Device device = group_->device();
  if (plan_->creates_graph()) graph_stream_ = current_stream(device);
  group_->count_exchange();
  // The store may have to convert them, which is work for the computing's stream. They must outlive the fold.
  if (stream.is_beside(device)) existing_ = existing_gradients(*group_);
  const auto start = [&] {
    Communicator& shards = network.shards(group_->owners());
    terms_ = sums_natively_ ? sum_natively(*group_, *plan_, own.by_parameter, shards)
                            : send_terms(plan_, own.by_parameter, shards);
  };
  // The computing waits for the packing alone, and can then reuse the gradients' memory.
  stream.run(device, Waiter::Stream, start).wait();
  if (!stream.is_beside(device)) return;
  // A wait only orders streams there, so every stage is queued now. The computing waits for them a round later.
  stored_ = stream.run(device, group_->waiter(), [&] {
    while (stage_ != Stage::Stored) take_stage();
  });
}

Exchange::Stage Exchange::stage_after_exchange() const {
  if (group_->is_replicated() && network_.ranks() > 1) return Stage::Spreading;
  if (group_->replicas() == 1) return Stage::Stored;
  return sums_natively_ ? Stage::SummingReplicas : Stage::Relaying;
}

bool Exchange::has_started_all_transfers() const {
  if (stage_ == Stage::Exchanging) return stage_after_exchange() == Stage::Stored;
  return stage_ != Stage::Relaying || relay_->is_at_last_hop();
}

void Exchange::advance() {
  const TraceRange range("fold", group_->name());
  if (stage_ != Stage::Stored) stored_ = stream_.run(group_->device(), group_->waiter(), [&] { take_stage(); });
  stored_.wait();
}

void Exchange::take_stage() {
  if (stage_ == Stage::Relaying) return relay_->is_at_last_hop() ? finish_relay() : relay_->advance();
  if (stage_ == Stage::Spreading) return finish_spreading();
  const Arrival arrival = terms_.work.wait();
  stage_ = stage_ == Stage::Exchanging ? stage_after_exchange() : Stage::Stored;
  if (stage_ == Stage::SummingReplicas) {
    terms_.work = network_.replicas(group_->owners()).all_reduce(arrival.bytes, Reduction::Sum);
    return;
  }
  Terms terms = std::exchange(terms_.find, {})(arrival);
  if (stage_ == Stage::Spreading) return fold_and_spread(terms);
  stage_ == Stage::Relaying ? start_relay(std::move(terms)) : fold_shards(terms);
}

void Exchange::store(const GradientWriter& write) {
  stage_ = Stage::Stored;
  std::vector<at::ScalarType> dtypes = grad_dtypes_;
  if (is_absent_everywhere_ && !group_->device().is_cpu()) current_stream(group_->device()).synchronize();
  for (std::size_t index = 0; is_absent_everywhere_ && index < dtypes.size(); ++index) {
    int senders = 0;
    for (const auto& [first, end, ready] : plan_->ready().runs())
      senders += ready.dtypes[index] == kUnused ? 0 : end - first;
    if (is_absent_everywhere_(index, senders)) dtypes[index] = kUnused;
  }
  store_gradients(*group_, dtypes, graph_stream_, write);
}

void Exchange::fold_shards(const Terms& terms) {
  store([&](const std::vector<GradientTarget>& targets) {
    std::vector<FoldJob> jobs;
    jobs.reserve(targets.size());
    for (const auto& [index, previous, total] : targets) jobs.push_back({terms[index], previous, total});
    fold_all(jobs, group_->fold_rule());
  });
}

void Exchange::fold_and_spread(const Terms& terms) {
  const std::vector<at::Tensor> existing = existing_gradients(*group_);
  const auto fold = [&](const std::vector<ByteRange>& pieces, const at::Tensor& buffer) {
    std::vector<FoldJob> jobs;
    for (std::size_t index = 0; index < pieces.size(); ++index) {
      if (pieces[index].size == 0) continue;
      const at::Tensor& whole = existing[index];
      jobs.push_back({terms[index],
                      whole.defined() ? owned_piece(whole.contiguous(), network_.rank(), network_.ranks()) : whole,
                      view_bytes(buffer, pieces[index], grad_dtypes_[index])});
    }
    fold_all(jobs, group_->fold_rule());
  };
  spread_ = network_.world().all_gather(group_->layout_for(grad_dtypes_), group_->device(), fold);
}

void Exchange::finish_spreading() {
  const at::Tensor whole = spread_.wait().bytes;
  const Layout layout = group_->layout_for(grad_dtypes_);
  store([&](const std::vector<GradientTarget>& targets) {
    std::vector<Cast> copies;
    copies.reserve(targets.size());
    for (const GradientTarget& target : targets) {
      copies.push_back({view_bytes(whole, layout.in_whole(target.index), grad_dtypes_[target.index]), target.total});
    }
    cast_all(copies);
  });
}

void Exchange::start_relay(Terms terms) {
  const bool relays = group_->behaviour().sync_replicas;
  std::vector<at::ScalarType> sum_dtypes(terms.size(), kUnused);
  std::vector<at::Tensor> kept_sums(terms.size());
  for (std::size_t index = 0; index < terms.size(); ++index) {
    Parameter& parameter = *group_->parameters()[index];
    at::Tensor& kept = parameter.kept.for_replicas;
    const at::ScalarType widest_term = plan_->term_dtypes()[index];
    if (widest_term == kUnused && !kept.defined()) continue;
    if (widest_term == kUnused) grad_dtypes_[index] = parameter.grad_dtype(kept.scalar_type());
    at::ScalarType& dtype = sum_dtypes[index] = widened(grad_dtypes_[index]);
    if (widest_term != kUnused) dtype = c10::promoteTypes(dtype, widest_term);
    if (kept.defined()) terms[index].insert(terms[index].begin(), std::exchange(kept, {}));
    if (relays) continue;
    kept = kept_sums[index] =
        at::empty({parameter.stored().values.numel()}, at::TensorOptions(dtype).device(group_->device()));
  }
  if (relays) {
    relay_.emplace(group_, std::move(terms), std::move(sum_dtypes), grad_dtypes_, network_.replicas(group_->owners()));
  } else {
    stage_ = Stage::Stored;
    sum_into(terms, kept_sums);
  }
}

void Exchange::finish_relay() {
  const std::vector<at::Tensor> results = relay_->wait_for_result();
  store([&](const std::vector<GradientTarget>& targets) {
    for (const GradientTarget& target : targets) queue_copy(results[target.index], target.total);
  });
}

}  // namespace isoshard
