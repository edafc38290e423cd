#include "unit/parameter_group.h"

#include <ATen/core/functional.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <cmath>

#include "device/bytes.h"
#include "device/segments.h"
#include "device/trace.h"
#include "isoshard/error.h"
#include "isoshard/fingerprint.h"
#include "kernels/hash.h"

namespace isoshard {

ParameterGroup::ParameterGroup(std::string name, std::shared_ptr<ParameterStore> store, Strategy strategy,
                               Precision precision, Placement placement, int rank, int ranks)
    : name_(std::move(name)),
      store_(std::move(store)),
      strategy_(strategy),
      precision_(std::move(precision)),
      placement_(placement),
      rank_(rank),
      ranks_(ranks),
      layout_({}, 1),
      layouts_({}, rank, ranks, 1, 1) {
  precision_.validate();
  if (replicas() < 1 || ranks % replicas() != 0 || (is_replicated() && replicas() > 1)) {
    throw Error("unit '", name_, "' cannot have ", replicas(), " replicas on ", ranks,
                " ranks. Use a sharded unit, and a number that divides the ranks.");
  }
}

void ParameterGroup::connect(GradientTaps::Gate gate, Share share) {
  gate_ = std::move(gate);
  share_ = std::move(share);
}

void ParameterGroup::set_behaviour(const Behaviour& asked) { apply(asked, step_.micro_batch()); }

void ParameterGroup::set_micro_batch(const MicroBatch& micro_batch) { apply(asked_behaviour_, micro_batch); }

void ParameterGroup::apply(const Behaviour& asked, const MicroBatch& micro_batch) {
  Behaviour behaviour = asked;
  // A rank's micro-batches are not neighbours in the sum, so no tree lets it add them up first.
  if (step_.is_reproducible()) behaviour.sync_gradients = behaviour.sync_replicas = true;
  if (micro_batch.role == MicroBatch::Role::Joined) behaviour.sync_gradients = true;
  const double factor = behaviour.divide_factor.value_or(1);
  if (!std::isnormal(static_cast<float>(factor)) || factor < 0) {
    throw Error("the gradient divide factor is ", factor,
                ". Use a positive number that fp32 can hold; 1 gives the sum.");
  }
  if (const int shards = behaviour.shards_after_forward; shards < 0 || (shards > 0 && owners() % shards != 0)) {
    throw Error("reshard_after_forward is ", shards, ". Use True, False, or a divisor of the ", owners(), " shards.");
  }
  if (micro_batch.turn && !(behaviour.sync_gradients && behaviour.sync_replicas)) {
    throw Error("no_sync cannot be used on unit '", name_, "' in a step that was dealt by its reduction tree, which ",
                "already communicates only when a branch is complete. Leave synchronisation on.");
  }
  if (micro_batch.held_wave) behaviour.sync_gradients = false;
  const auto shared = [](const Behaviour& b) {
    return std::tie(b.divide_factor, b.widen_lookups, b.shards_after_forward, b.sync_replicas);
  };
  if (shared(behaviour) != shared(behaviour_)) signature_.reset();
  if (!behaviour.keep_gathered_memory) kept_whole_.reset();
  behaviour_ = behaviour;
  asked_behaviour_ = asked;
  step_.micro_batch_ = micro_batch;
}

void ParameterGroup::set_tree(const std::shared_ptr<TreeProgress>& progress) {
  step_.progress_ = progress;
  step_.micro_batch_.turn.reset();
  step_.tree_state_ = std::make_shared<TreeState>(store_);
  if (progress) progress->include(step_.tree_state_);
  signature_.reset();
}

c10::Device ParameterGroup::device() const {
  if (placement_.compute_device) return *placement_.compute_device;
  return parameters_.empty() ? c10::Device(c10::kCPU) : parameters_.front()->stored().values.device();
}

bool ParameterGroup::is_offloaded() const {
  return !parameters_.empty() && parameters_.front()->stored().values.device() != device();
}

bool ParameterGroup::is_trained() const {
  return std::ranges::any_of(parameters_, [](const auto& p) { return p->stored().requires_grad; });
}

FoldRule ParameterGroup::fold_rule() const {
  return {behaviour_.divide_factor.value_or(ranks_), precision_.reduce_dtype};
}

void ParameterGroup::refresh() {
  const std::vector<StoredParameter>& stored = store_->parameters();
  for (const StoredParameter& parameter : stored) validate(parameter);
  const auto can_follow = [](const auto& parameter, const StoredParameter& now) { return parameter->can_follow(now); };
  const bool is_alike = std::equal(parameters_.begin(), parameters_.end(), stored.begin(), stored.end(), can_follow);
  if (!is_alike || !is_adopted_) rebuild(stored);
  for (std::size_t index = 0; index < stored.size(); ++index) {
    if (parameters_[index]->stored().requires_grad != stored[index].requires_grad) signature_.reset();
    parameters_[index]->follow(stored[index]);
  }
}

void ParameterGroup::follow_freezing() {
  const std::vector<bool> trainable = store_->trainable();
  for (std::size_t index = 0; index < parameters_.size() && trainable.size() == parameters_.size(); ++index) {
    if (parameters_[index]->stored().requires_grad == trainable[index]) continue;
    signature_.reset();
    parameters_[index]->set_requires_grad(trainable[index]);
  }
}

std::int64_t ParameterGroup::count_replacements() const {
  std::int64_t count = replacements_before_rebuild_;
  for (const auto& parameter : parameters_) count += parameter->count_replacements();
  return count;
}

std::int64_t ParameterGroup::count_changes() const {
  std::int64_t count = 0;
  for (const auto& parameter : parameters_) count += parameter->count_changes();
  return count;
}

std::vector<std::uint64_t> ParameterGroup::fingerprint_shards() const {
  return c10::fmap(parameters_,
                   [](const auto& p) { return p->stored().is_assembled ? 0 : fingerprint_of(p->stored().values); });
}

void ParameterGroup::watch_values(bool may_wait) {
  if (residence_ == Residence::Sharded) changes_at_gather_ = count_changes();
  if (may_wait || device().is_cpu() || is_offloaded()) watched_values_ = fingerprint_shards();
}

void ParameterGroup::watch_copies(bool for_forward) {
  if (residence_ != Residence::Gathered) return;
  for (const auto& parameter : parameters_) parameter->watch_copy();
  if (!device().is_cpu()) copy_check_.begin(parameters_, for_forward);
}

bool ParameterGroup::is_stale() const {
  return count_changes() != changes_at_gather_ || (!watched_values_.empty() && fingerprint_shards() != watched_values_);
}

void ParameterGroup::note_changes(bool are_from_step) {
  if (has_replicas() && !parameters_.empty()) doubt_.note_changes(count_changes(), are_from_step, !is_replicated());
}

void ParameterGroup::validate(const StoredParameter& stored) const {
  const auto dimensions = static_cast<std::int64_t>(is_replicated() ? 0 : stored.shape.size());
  if (stored.shard_dim < 0 || stored.shard_dim >= std::max<std::int64_t>(1, dimensions)) {
    throw Error("in unit '", name_, "', '", stored.names.front(), "' cannot be cut along dimension ", stored.shard_dim,
                ". Name one that it has.");
  }
  const Extent extent = extent_of(cut_shape_of(stored), stored.values.scalar_type());
  const bool is_whole = is_replicated() || stored.shape.empty();
  const std::int64_t rows = is_whole ? extent.rows : owned_rows(extent.rows, rank_ % owners(), owners()).count;
  if (static_cast<std::int64_t>(stored.values.nbytes()) != rows * extent.row_bytes) {
    throw Error("in unit '", name_, "', '", stored.names.front(), "' has shape ", at::IntArrayRef(stored.shape),
                ", so rank ", rank_, " should hold ", rows, " rows of it, but it holds ", stored.values.sizes(),
                ". Cut shards as torch.chunk does.");
  }
  const at::Tensor& values = stored.values;
  if (!stored.is_assembled && values.is_contiguous() && values.storage().nbytes() < values.nbytes()) {
    throw Error("in unit '", name_, "', the memory of '", stored.names.front(), "' has been freed. Restore it first.");
  }
}

void ParameterGroup::rebuild(const std::vector<StoredParameter>& stored) {
  release();
  drop_post_forward_shard();
  std::vector<std::shared_ptr<Parameter>> parameters;
  std::vector<at::Tensor> gathered;
  std::vector<Extent> extents;
  for (const StoredParameter& parameter : stored) {
    const at::ScalarType dtype = parameter.values.scalar_type();
    const at::ScalarType compute = parameter.compute_dtype.value_or(precision_.compute_dtype(parameter.names, dtype));
    if (precision_.reduce_dtype == at::kDouble && parameter.requires_grad && dtype != at::kDouble &&
        compute != at::kDouble) {
      throw Error("reduce_dtype is float64, but in unit '", name_, "', '", parameter.names.front(), "' is ",
                  dtype_name(dtype), " and is summed in float32. Leave reduce_dtype unset, or store it in float64.");
    }
    const c10::Device device = placement_.compute_device.value_or(parameter.values.device());
    parameters.push_back(std::make_shared<Parameter>(
        parameter, Parameter::Setting{store_.get(), parameters.size(), compute, precision_.grad_dtype, device,
                                      is_replicated(), rank_ % owners(), owners(), gate_}));
    gathered.push_back(parameters.back()->make_gathered());
    extents.push_back(parameters.back()->gathered_extent());
  }
  // If the store is interrupted, it holds some of the old leaves and some of the new.
  is_adopted_ = false;
  const std::vector<at::Tensor> leaves = store_->adopt(gathered);
  for (std::size_t index = 0; index < parameters.size(); ++index) {
    parameters[index]->set_leaf(leaves.at(index));
    parameters[index]->detach(name_);
  }
  // Gradients that wait for synchronisation stay with their parameters.
  for (const auto& earlier : parameters_) {
    if (earlier->kept.is_empty() && !earlier->kept.has_open_branch()) continue;
    for (const auto& parameter : parameters) {
      const bool is_same = parameter->name() == earlier->name() && parameter->stored().shape == earlier->stored().shape;
      if (is_same) parameter->kept = earlier->kept;
    }
  }
  replacements_before_rebuild_ = count_replacements();
  parameters_ = std::move(parameters);
  is_adopted_ = true;
  compute_bytes_ = 0;
  std::vector<Extent> shapes;
  for (const auto& parameter : parameters_) {
    const auto [rows, columns] = shapes.emplace_back(extent_of(parameter->cut_shape(), at::kByte));
    compute_bytes_ += rows * columns * static_cast<std::int64_t>(c10::elementSize(parameter->compute_dtype()));
  }
  layouts_ = {std::move(shapes), rank_, ranks_, owners(), is_replicated() ? 1 : owners()};
  layout_ = post_forward_layout_ =
      Layout(std::move(extents), is_replicated() ? 1 : owners(), device().is_cpu() ? kAlignment : kDeviceAlignment);
  copy_check_ = CopyCheck(/*may_compare=*/!device().is_cpu() && !is_offloaded() && !is_replicated());
  kept_whole_.reset();
  if (step_.tree_state_) step_.tree_state_->forget();
  signature_.reset();
}

std::uint64_t ParameterGroup::signature() {
  if (!signature_) signature_ = signature_of(describe(*this));
  return *signature_;
}

Work ParameterGroup::start_all_gather(Network& network, SideStream& stream, Waiter waiter) {
  const TraceRange range("gather", name_);
  if (is_replicated() || parameters_.empty()) return all_gather_shards(*alone_);
  ++stats_.gathers;
  meter_ = network.shared_meter();
  const Charge charge(meter_->traffic, stats_, stats_.seconds_waiting_for_gathers);
  Work work;
  Fence started = stream.run(device(), waiter, [&] {
    work = has_post_forward_shard()
               ? all_gather_post_forward_shard(network.gathering_shards(post_forward_layout_.ranks()))
               : all_gather_shards(network.gathering_shards(owners()));
  });
  if (!started.is_pending()) return work;
  // The unpacking is left to the caller's stream. Done early, it would double the memory of a prefetched unit.
  return std::move(work).finished_by([started = std::move(started)](Work& inner) mutable {
    started.wait();
    return inner.wait();
  });
}

Work ParameterGroup::all_gather_shards(Communicator& communicator) const {
  return communicator.all_gather(
      layout_, device(),
      [&](const std::vector<ByteRange>& pieces, const at::Tensor& buffer) {
        std::vector<Cast> casts;
        for (std::size_t index = 0; index < pieces.size(); ++index) {
          if (pieces[index].size == 0) continue;
          const Parameter& parameter = *parameters_[index];
          casts.push_back({parameter.rows_first(fetched_to(buffer.device(), parameter.stored().values)),
                           view_bytes(buffer, pieces[index], parameter.compute_dtype())});
        }
        cast_all(casts);
      },
      kept_whole_);
}

Work ParameterGroup::all_gather_post_forward_shard(Communicator& holders) const {
  return holders.all_gather(
      post_forward_layout_, device(),
      [&](const std::vector<ByteRange>& pieces, const at::Tensor& buffer) {
        copy_pieces(post_forward_shard_, post_forward_layout_.pieces_in_parcel(holders.rank()), buffer, pieces);
      },
      kept_whole_);
}

void ParameterGroup::keep_post_forward_shard(const at::Tensor& whole) {
  if (post_forward_layout_.ranks() != behaviour_.shards_after_forward)
    post_forward_layout_ = layout_.recut(behaviour_.shards_after_forward);
  const int member = rank_ % post_forward_layout_.ranks();
  post_forward_shard_ = allocate_bytes(post_forward_layout_.parcel_bytes(member), device());
  copy_pieces(whole, post_forward_layout_.pieces_in_whole(member), post_forward_shard_,
              post_forward_layout_.pieces_in_parcel(member));
}

void ParameterGroup::start_gather(Work work) {
  if (!post_forward_shard_.defined()) {
    for (const auto& parameter : parameters_) parameter->note_gather();
    changes_at_gather_ = count_changes();
  }
  watched_values_.clear();
  arrival_ = std::move(work);
  residence_ = Residence::Gathering;
}

void ParameterGroup::finish_gather(bool keeps_post_forward_shard) {
  if (residence_ != Residence::Gathering) return;
  residence_ = Residence::Sharded;
  std::optional<Charge> charge;
  if (meter_) charge.emplace(meter_->traffic, stats_, stats_.seconds_waiting_for_gathers);
  at::Tensor whole = arrival_.wait().bytes;
  if (behaviour_.keep_gathered_memory && !whole.is_same(kept_whole_)) {
    if (!kept_whole_.defined()) kept_whole_ = allocate_bytes(layout_.whole_bytes(), device());
    cast_all({{view_bytes(whole, {0, layout_.whole_bytes()}), kept_whole_}});
    whole = kept_whole_;
  }
  for (std::size_t index = 0; index < parameters_.size(); ++index) {
    parameters_[index]->attach(view_bytes(whole, layout_.in_whole(index)), behaviour_.keep_gathered_memory);
  }
  if (keeps_post_forward_shard) keep_post_forward_shard(whole);
  watched_values_.clear();
  stats_.gathered_bytes = whole.numel();
  residence_ = Residence::Gathered;
}

void ParameterGroup::release() {
  store_writes();
  copy_check_.end(name_);
  is_shown_outside_calls_ = false;
  const bool is_gathered = residence_ == Residence::Gathered;
  // First, so that the module never shows a copy that has no memory.
  if (is_gathered || showing_ != Showing::Stored) {
    showing_ = Showing::Unknown;
    store_->release_copies();
    showing_ = Showing::Stored;
  }
  if (is_gathered) {
    for (const auto& parameter : parameters_) parameter->detach(name_);
    // The store can now free what it has assembled.
    if (has_assembled_parameter()) store_->release_copies();
  }
  arrival_ = {};
  stats_.gathered_bytes = 0;
  is_held_ = false;
  residence_ = Residence::Sharded;
}

void ParameterGroup::show_gathered() {
  if (showing_ == Showing::Gathered) return;
  showing_ = Showing::Unknown;
  store_->show_gathered();
  for (std::size_t index = 0; index < parameters_.size(); ++index) {
    if (parameters_[index]->stored().is_assembled) parameters_[index]->set_assembled_leaf(store_->assembled(index));
  }
  showing_ = Showing::Gathered;
}

void ParameterGroup::show_stored() {
  if (showing_ == Showing::Stored) return;
  showing_ = Showing::Unknown;
  store_->show_stored();
  showing_ = Showing::Stored;
}

// A pipeline, which turns both settings off, adds to a copy's own `.grad`.
void ParameterGroup::show_outside_calls() {
  is_shown_outside_calls_ = true;
  if (showing_ != Showing::Gathered || !asked_behaviour_.sync_gradients || !behaviour_.reshard_after_backward) return;
  showing_ = Showing::Unknown;
  if (!store_->show_gradients()) showing_ = Showing::Gathered;
}

std::optional<std::uint64_t> ParameterGroup::store_writes(bool ends_forward) {
  if (residence_ != Residence::Gathered) return {};
  const bool was_shown = is_shown_outside_calls_ && device().is_cpu();
  if (internals::in_backward()) is_shown_outside_calls_ = false;
  std::vector<std::pair<Parameter*, Write>> writes;
  auto cancelling = c10::make_scope_exit([&] { copy_check_.cancel(); });
  for (const auto& parameter : parameters_) {
    if (Write write = parameter->take_write(ends_forward, was_shown); write.kind != Write::Kind::None)
      writes.emplace_back(parameter.get(), std::move(write));
  }
  if (ends_forward && !device().is_cpu() && !internals::in_backward() && count_changes() == changes_at_gather_) {
    copy_check_.compare_with_shards(parameters_, name_);
  }
  if (writes.empty()) {
    cancelling.release();
    if (ends_forward) copy_check_.end(name_);
    return {};
  }
  // Against newer stored values, every element of the copy would look written to.
  const bool is_outdated = is_stale();
  std::optional<std::uint64_t> fingerprint;
  for (const auto& [parameter, write] : writes) {
    if (is_outdated) {
      throw Error("in unit '", name_, "', '", parameter->name(), "' was changed in place while it was gathered, and ",
                  "the stored parameters were changed too. The first change is lost. Call reshard() before either.");
    }
    parameter->store_write(name_, write);
    if (has_replicas() && (is_replicated() || write.kind == Write::Kind::Hidden)) doubt_.raise();
    if (write.kind == Write::Kind::Hidden || is_replicated() || ranks_ == 1) continue;
    fingerprint = mix_into(fingerprint.value_or(1), fingerprint_of(parameter->gathered_values()));
  }
  if (!watched_values_.empty()) watched_values_ = fingerprint_shards();
  if (fingerprint) drop_post_forward_shard();
  return fingerprint;
}

bool ParameterGroup::has_written_parameter() const {
  return std::ranges::any_of(parameters_, [](const auto& p) { return p->stored().is_written; });
}

bool ParameterGroup::has_assembled_parameter() const {
  return std::ranges::any_of(parameters_, [](const auto& p) { return p->stored().is_assembled; });
}

bool ParameterGroup::shares_memory_with(const at::Tensor& tensor) const {
  return std::ranges::any_of(parameters_, [&](const auto& p) { return p->shares_memory_with(tensor); });
}

}  // namespace isoshard
