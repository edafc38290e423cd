// Those of a unit's parameters that lie on one mesh, and whether they are gathered. It does what it is told: the
// scheduler decides when.
//
//   Sharded --start_gather--> Gathering --finish_gather--> Gathered --release--> Sharded
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "comm/network.h"
#include "device/fold.h"
#include "device/side_stream.h"
#include "isoshard/precision.h"
#include "isoshard/traffic.h"
#include "isoshard/unit_options.h"
#include "step/progress.h"
#include "unit/copy_check.h"
#include "unit/description.h"
#include "unit/gradient_layouts.h"
#include "unit/parameter.h"
#include "unit/replica_doubt.h"

namespace isoshard {

// What an engine sends or waits for while a charge lives is added to one unit's figures. Charges must not nest.
class Charge {
 public:
  Charge(const Traffic& traffic, UnitStats& stats, double& seconds_waiting)
      : traffic_(traffic), before_(traffic), stats_(stats), seconds_waiting_(seconds_waiting) {}
  Charge(const Charge&) = delete;
  Charge& operator=(const Charge&) = delete;

  ~Charge() {
    stats_.gather_bytes += traffic_.gather_bytes - before_.gather_bytes;
    stats_.exchange_bytes += traffic_.exchange_bytes - before_.exchange_bytes;
    seconds_waiting_ += traffic_.seconds_waiting - before_.seconds_waiting;
  }

 private:
  const Traffic& traffic_;
  Traffic before_;
  UnitStats& stats_;
  double& seconds_waiting_;
};

enum class Residence : std::uint8_t { Sharded, Gathering, Gathered };

// The same number on every rank, given when the ranks first agree on a unit.
using GroupId = std::int64_t;
inline constexpr GroupId kNoGroup = -1;

// Returns every rank's message, as `Engine::share` does.
using Share = std::function<std::vector<std::string>(const std::string& purpose, const std::string& message)>;

class ParameterGroup {
 public:
  ParameterGroup(std::string name, std::shared_ptr<ParameterStore> store, Strategy strategy, Precision precision,
                 Placement placement, int rank, int ranks);

  // How autograd's nodes reach the scheduler. Call it before the first refresh.
  void connect(GradientTaps::Gate gate, Share share);
  const GradientTaps::Gate& gate() const { return gate_; }
  const Share& share() const { return share_; }

  // Its unit's.
  const std::string& name() const { return name_; }
  void rename(std::string name) { name_ = std::move(name); }
  GroupId id() const { return id_; }
  void set_id(GroupId id) { id_ = id; }

  const UnitStats& stats() const { return stats_; }
  std::int64_t whole_bytes() const { return layout_.whole_bytes(); }
  void count_exchange() { ++stats_.exchanges; }
  Charge charge_exchange(const Meter& meter) { return {meter.traffic, stats_, stats_.seconds_waiting_for_exchanges}; }

  // What it does, which a step can overrule: in reproducible mode it synchronises, whatever it is asked.
  const Behaviour& behaviour() const { return behaviour_; }
  const Behaviour& asked_behaviour() const { return asked_behaviour_; }
  void set_behaviour(const Behaviour& asked);
  // Where a step says which micro-batch each backward is, ranks may differ in what they ask.
  bool is_asked_to_wait() const {
    return step_.is_reproducible() && !step_.turn() &&
           !(asked_behaviour_.sync_gradients && asked_behaviour_.sync_replicas);
  }

  StepPart& step() { return step_; }
  const StepPart& step() const { return step_; }
  void set_micro_batch(const MicroBatch& micro_batch);
  void set_tree(const std::shared_ptr<TreeProgress>& progress);

  bool is_replicated() const { return strategy_ == Strategy::Replicate; }
  Residence residence() const { return residence_; }
  ParameterStore& store() const { return *store_; }
  const std::vector<std::shared_ptr<Parameter>>& parameters() const { return parameters_; }
  c10::Device device() const;
  bool is_offloaded() const;
  Waiter waiter() const { return is_offloaded() ? Waiter::Cpu : Waiter::Stream; }
  const Precision& precision() const { return precision_; }
  FoldRule fold_rule() const;
  // The size of all its parameters, whole, in their compute dtypes.
  std::int64_t compute_bytes() const { return compute_bytes_; }
  bool is_trained() const;
  int rank() const { return rank_; }
  int ranks() const { return ranks_; }
  int replicas() const { return placement_.replicas; }
  // How many neighbouring ranks divide a gradient between them.
  int owners() const { return ranks_ / replicas(); }
  const GradientLayouts& layouts() const { return layouts_; }

  // Catches up with the store. If the parameters changed in kind, the unit is released first.
  void refresh();
  // Catches up with freezing and thawing alone, which is safe between a forward and its backward.
  void follow_freezing();

  // Grows when the stored tensors are replaced.
  std::int64_t count_replacements() const;
  // Grows then too, and with each write to them that moves a version counter.
  std::int64_t count_changes() const;
  std::vector<std::uint64_t> fingerprint_shards() const;

  // Whether the stored values have changed since the gather that is under way or done, or else since `watch_values`.
  // It sees what moves a version counter. From `watch_values` until a gather ends it sees any change, but on an
  // accelerator only if the CPU `may_wait`.
  bool is_stale() const;
  void watch_values(bool may_wait = false);

  // Call it when a script gets the copies. On an accelerator, a write that `store_writes` misses then fails on the
  // device, at the forward's end or at `release`.
  void watch_copies(bool for_forward = false);

  ReplicaDoubt& doubt() { return doubt_; }
  void note_changes(bool are_from_step);

  // A hash of its description, as of the last refresh.
  std::uint64_t signature();

  // Collective unless the unit is replicated. The unit's state does not change. Unless the CPU is the `waiter`, an
  // offloaded unit's shards must stay as they are until the CPU has waited for the stream.
  Work start_all_gather(Network& network, SideStream& stream, Waiter waiter);

  void start_gather(Work work);
  // All ranks must keep a post-forward shard, and drop it, at the same point. In between, `start_all_gather` gathers
  // from it.
  void finish_gather(bool keeps_post_forward_shard = false);
  void release();
  void drop_post_forward_shard() { post_forward_shard_.reset(); }
  bool has_post_forward_shard() const { return post_forward_shard_.defined(); }
  bool has_arrived() const { return arrival_.is_complete(); }

  // The user has asked for this copy to last. `release` ends that.
  void hold(bool is_held) { is_held_ = is_held; }
  bool is_held() const { return is_held_; }

  // A replicated unit shows its stored parameters between forward and backward, while it stays gathered.
  void show_gathered();
  void show_stored();
  // For a unit that goes on showing its copies to the script, whose `.grad` must not hide the stored ones'.
  void show_outside_calls();

  // Copies what the user wrote to the gathered parameters into the stored ones. If a sharded unit was written to,
  // returns a fingerprint of the result, which every rank must have alike.
  std::optional<std::uint64_t> store_writes(bool ends_forward = false);
  bool has_written_parameter() const;
  bool has_assembled_parameter() const;
  bool shares_memory_with(const at::Tensor& tensor) const;

 private:
  void rebuild(const std::vector<StoredParameter>& stored);
  Work all_gather_shards(Communicator& communicator) const;
  Work all_gather_post_forward_shard(Communicator& holders) const;
  void keep_post_forward_shard(const at::Tensor& whole);
  void validate(const StoredParameter& stored) const;
  void apply(const Behaviour& asked, const MicroBatch& micro_batch);
  bool has_replicas() const { return is_replicated() ? ranks_ > 1 : replicas() > 1; }

  std::string name_;
  GroupId id_ = kNoGroup;
  UnitStats stats_;
  std::shared_ptr<const Meter> meter_;  // From its first gather between ranks.
  GradientTaps::Gate gate_;
  Share share_;
  std::shared_ptr<ParameterStore> store_;
  Strategy strategy_;
  Precision precision_;
  Placement placement_;
  Behaviour behaviour_;
  Behaviour asked_behaviour_;
  StepPart step_;
  int rank_;
  int ranks_;

  std::vector<std::shared_ptr<Parameter>> parameters_;
  bool is_adopted_ = true;
  std::int64_t replacements_before_rebuild_ = 0;
  Layout layout_;
  GradientLayouts layouts_;
  std::unique_ptr<Communicator> alone_ = make_solo_communicator();
  std::int64_t compute_bytes_ = 0;
  std::optional<std::uint64_t> signature_;

  Residence residence_ = Residence::Sharded;
  Work arrival_;
  bool is_held_ = false;
  at::Tensor kept_whole_;          // What every gather fills, under `keep_gathered_memory`.
  at::Tensor post_forward_shard_;  // This rank's parcel of it.
  Layout post_forward_layout_{{}, 1};
  std::int64_t changes_at_gather_ = 0;
  std::vector<std::uint64_t> watched_values_;
  CopyCheck copy_check_;
  bool is_shown_outside_calls_ = false;
  ReplicaDoubt doubt_;

  // A signal's handler can interrupt the store as it changes from one to the other.
  enum class Showing : std::uint8_t { Stored, Unknown, Gathered };
  Showing showing_ = Showing::Stored;
};

using GroupRef = std::shared_ptr<ParameterGroup>;

}  // namespace isoshard
