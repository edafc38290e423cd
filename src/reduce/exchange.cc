#include "reduce/exchange.h"

#include <ATen/ops/empty.h>

#include <algorithm>

#include "device/bytes.h"
#include "device/trace.h"

namespace isoshard {
namespace {

std::vector<TreeJob> jobs_for(std::vector<Terms>& sums, const std::vector<at::ScalarType>& dtypes) {
  std::vector<TreeJob> jobs;
  for (std::size_t index = 0; index < sums.size(); ++index) {
    if (dtypes[index] != kUnused) jobs.push_back({&sums[index], dtypes[index]});
  }
  return jobs;
}

}  // namespace

Exchange::Exchange(GroupRef group, const OwnTerms& own, std::shared_ptr<const ExchangePlan> plan, Network& network,
                   SideStream& stream)
    : group_(std::move(group)),
      plan_(std::move(plan)),
      network_(network),
      stream_(stream),
      sums_natively_(network.sums_natively() && network.shards(group_->owners()).reduces() &&
                     network.replicas(group_->owners()).reduces()),
      first_of_all_(own.first_of_all),
      own_first_(own.first),
      ends_step_(own.ends_step),
      is_marked_(group_->step().is_reproducible() && group_->step().turn()),
      is_absent_(own.by_parameter.size()),
      grad_dtypes_(plan_->grad_dtypes) {
  const TraceRange range("exchange", group_->name());
  const c10::Device device = group_->device();
  if (plan_->creates_graph) graph_stream_ = current_stream(device);
  group_->count_exchange();
  const Charge charge = group_->charge_exchange(network.meter());
  for (std::size_t index = 0; own.is_absent_everywhere && index < is_absent_.size(); ++index) {
    is_absent_[index] = std::bind_front(own.is_absent_everywhere, index, plan_->count_senders(index));
  }
  // The store may have to convert them, which is work for the computing's stream. They must outlive the fold.
  if (stream.is_beside(device)) existing_ = existing_gradients(*group_);
  const auto start = [&] {
    Communicator& cell = network.shards(plan_->route.cell);
    if (const auto& staged = plan_->staged) {
      terms_ = {staged->send_within_cell(own.by_parameter, device, cell),
                [staged](const Arrival& arrival) { return staged->terms_within_cell(arrival); }};
    } else {
      terms_ = sums_natively_ ? sum_natively(*group_, grad_dtypes_, own.by_parameter, cell)
                              : send_terms(plan_->direct, own.by_parameter, cell);
    }
  };
  // The computing waits for the packing alone, and can then reuse the gradients' memory.
  stream.run(device, Waiter::Stream, start).wait();
  if (!stream.is_beside(device)) return;
  // On a GPU, `wait` does not block the CPU, so queue every stage now. The compute stream joins in the next round.
  stored_ = stream.run(device, group_->waiter(), [&] {
    while (stage_ != Stage::Stored) take_stage();
  });
}

// For the stages that bring terms.
Exchange::Stage Exchange::stage_after(Stage stage) const {
  if (stage == Stage::SummingReplicas || !changes_gradients()) return Stage::Stored;
  if (plan_->route.kind == Route::Kind::Relayed) return sums_natively_ ? Stage::SummingReplicas : Stage::Relaying;
  if (stage == Stage::Exchanging && plan_->route.cell < network_.ranks()) return Stage::Crossing;
  const bool spreads = group_->is_replicated() ? network_.ranks() > 1 : group_->replicas() > 1;
  return spreads ? Stage::Spreading : Stage::Stored;
}

std::int64_t Exchange::end_of_all() const {
  return first_of_all_ + plan_->place().branch * (network_.ranks() / plan_->place().team);
}

void Exchange::fold_into_gradients(std::vector<Total>& totals) {
  if (!plan_->follows_tree) return fold_from_left(*group_, totals);
  fold_on_tree(*group_, totals, {first_of_all_, ends_step_ ? kEndOfStep : end_of_all(), plan_->place().backward});
}

bool Exchange::has_started_all_transfers() const {
  if (stage_ == Stage::Exchanging || stage_ == Stage::Crossing) return stage_after(stage_) == Stage::Stored;
  return stage_ != Stage::Relaying || relay_->is_at_last_hop();
}

void Exchange::advance() {
  const TraceRange range("fold", group_->name());
  const Charge charge = group_->charge_exchange(network_.meter());
  if (stage_ != Stage::Stored) stored_ = stream_.run(group_->device(), group_->waiter(), [&] { take_stage(); });
  stored_.wait();
}

void Exchange::take_stage() {
  if (stage_ == Stage::Relaying) return relay_->is_at_last_hop() ? finish_relay() : relay_->advance();
  if (stage_ == Stage::Spreading) return finish_spreading();
  const Arrival arrival = terms_.work.wait();
  const Stage ended = std::exchange(stage_, stage_after(stage_));
  if (ended == Stage::Crossing) return fold(plan_->staged->sums_between_cells(arrival, origin()));
  if (stage_ == Stage::SummingReplicas) {
    terms_.work = network_.replicas(group_->owners()).all_reduce(arrival.bytes, Reduction::Sum);
    return;
  }
  take_terms(std::exchange(terms_.find, {})(arrival));
}

void Exchange::take_terms(Pieces terms) {
  if (stage_ == Stage::Relaying) return start_relay(std::move(terms));
  const TreePlace& place = plan_->place();
  // The back end's sum stands for every rank's term.
  const int member = network_.rank() % (sums_natively_ ? network_.ranks() : plan_->route.cell);
  const std::int64_t first = own_first_ - member * (place.team > 1 ? 1 : place.branch);
  std::vector<Terms> sums = plan_->placed(std::move(terms), network_.rank() - member, first);
  if (place.team > 1) add_to_team_branch(sums);
  if (changes_gradients()) stage_ == Stage::Crossing ? start_crossing(std::move(sums)) : fold(std::move(sums));
}

// At the branch's end, `sums` then has its total.
void Exchange::add_to_team_branch(std::vector<Terms>& sums) {
  for (std::size_t index = 0; index < sums.size(); ++index) {
    OpenBranch& branch = group_->parameters()[index]->kept.branches[plan_->place().backward];
    sums[index].insert(sums[index].begin(), branch.sums.begin(), branch.sums.end());
    if (plan_->count_senders(index) > 0) {
      note_micro_batch(*group_, branch, own_first_);
      branch.note_terms(is_absent_[index]);
    }
    is_absent_[index] = branch.is_absent;
  }
  const std::vector<TreeJob> jobs = jobs_for(sums, plan_->sum_dtypes);
  const int team = plan_->place().team;
  if (changes_gradients()) {
    close_branches(jobs, group_->step().tree(), group_->fold_rule().divisor);
  } else {
    fold_branches(jobs, group_->step().tree(), 0, own_first_ - network_.rank() % team + team,
                  group_->fold_rule().divisor);
  }
  for (std::size_t index = 0; index < sums.size(); ++index) {
    OpenBranch& branch = group_->parameters()[index]->kept.branches[plan_->place().backward];
    if (changes_gradients()) {
      branch = {};
      // Closing has carried it up the tree, past the branch's own place.
      for (PartialSum& sum : sums[index]) sum.first = own_first_;
    } else {
      branch.sums = std::move(sums[index]);
    }
  }
}

void Exchange::start_crossing(std::vector<Terms> sums) {
  const int cell = plan_->route.cell;
  if (const TreePlace& place = plan_->place(); place.team == 1) {
    const std::int64_t first = own_first_ - network_.rank() % cell * place.branch;
    fold_branches(jobs_for(sums, plan_->sum_dtypes), plan_->tree, first, first + cell * place.branch,
                  group_->fold_rule().divisor);
  }
  std::vector<at::Tensor> earlier;
  for (std::size_t index = 0; plan_->has_replica_sums && index < sums.size(); ++index) {
    earlier.push_back(std::exchange(group_->parameters()[index]->kept.for_replicas, {}));
  }
  terms_.work = plan_->staged->send_between_cells(earlier, sums, origin(), group_->device(), network_.replicas(cell));
}

void Exchange::fold(std::vector<Terms> sums) {
  // A hook may have changed `.grad` in this very backward.
  if (group_->step().follows_tree()) group_->step().tree_state().follow_user();
  if (stage_ == Stage::Spreading) return fold_and_spread(sums);
  store([&](const std::vector<GradientTarget>& targets) {
    std::vector<Total> totals;
    totals.reserve(targets.size());
    for (const auto& [index, previous, total] : targets) {
      totals.push_back({index, std::move(sums[index]), plan_->sum_dtypes[index], previous, total});
    }
    fold_into_gradients(totals);
  });
}

// Its whole is a replicated unit's gradients, or this rank's shards of them.
Layout Exchange::layout_of_spread() const {
  return plan_->staged ? group_->layouts().among_replicas(grad_dtypes_) : group_->layouts().among_owners(grad_dtypes_);
}

void Exchange::fold_and_spread(std::vector<Terms>& sums) {
  const std::vector<at::Tensor> existing = existing_gradients(*group_);
  const Layout layout = layout_of_spread();
  Communicator& folders = network_.gathering_replicas(network_.ranks() / layout.ranks());
  const auto fold_pieces = [&](const std::vector<ByteRange>& pieces, const at::Tensor& buffer) {
    std::vector<Total> totals;
    for (std::size_t index = 0; index < pieces.size(); ++index) {
      if (pieces[index].size == 0) continue;
      at::Tensor previous = existing[index];
      if (previous.defined()) {
        const at::Tensor rows =
            plan_->staged ? group_->parameters()[index]->flat_rows(previous) : previous.contiguous();
        previous = owned_piece(rows, folders.rank(), folders.ranks());
      }
      totals.push_back({index, std::move(sums[index]), plan_->sum_dtypes[index], previous,
                        view_bytes(buffer, pieces[index], grad_dtypes_[index])});
    }
    fold_into_gradients(totals);
  };
  spread_ = folders.all_gather(layout, group_->device(), fold_pieces);
}

void Exchange::finish_spreading() {
  const at::Tensor whole = spread_.wait().bytes;
  const Layout layout = layout_of_spread();
  store([&](const std::vector<GradientTarget>& targets) {
    std::vector<Cast> copies;
    for (const GradientTarget& target : targets) {
      const at::Tensor result = view_bytes(whole, layout.in_whole(target.index), grad_dtypes_[target.index]);
      group_->is_offloaded() ? queue_copy(result, target.total) : copies.push_back({result, target.total});
    }
    cast_all(copies);
  });
}

void Exchange::store(const GradientWriter& write) {
  stage_ = Stage::Stored;
  std::vector<at::ScalarType> dtypes = grad_dtypes_;
  const bool has_zeroed_terms = std::ranges::any_of(is_absent_, [](auto& each) { return bool(each); });
  if (has_zeroed_terms && !group_->device().is_cpu()) current_stream(group_->device()).synchronize();
  for (std::size_t index = 0; index < dtypes.size(); ++index) {
    if (is_absent_[index] && is_absent_[index]()) dtypes[index] = kUnused;
  }
  store_gradients(*group_, dtypes, graph_stream_, write);
  if (!group_->step().follows_tree()) return;
  if (!plan_->follows_tree) group_->step().tree_state().forget();
  group_->step().tree_state().end_fold(!ends_step_ && end_of_all() % group_->step().tree().period() != 0,
                                       group_->device().is_cpu() && !is_marked_);
}

void Exchange::start_relay(Pieces terms) {
  const bool relays = group_->behaviour().sync_replicas;
  std::vector<at::ScalarType> sum_dtypes = plan_->sum_dtypes;
  std::vector<at::Tensor> kept_sums(terms.size());
  for (std::size_t index = 0; index < terms.size(); ++index) {
    Parameter& parameter = *group_->parameters()[index];
    at::Tensor& kept = parameter.kept.for_replicas;
    at::ScalarType& dtype = sum_dtypes[index];
    if (dtype == kUnused && !kept.defined()) continue;
    if (dtype == kUnused) {
      grad_dtypes_[index] = parameter.grad_dtype(kept.scalar_type());
      dtype = widened(grad_dtypes_[index]);
    }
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
