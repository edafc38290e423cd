// Those of a unit's parameters that lie on one mesh, and whether they are gathered. It does what it is told: the
// scheduler decides when.
//
//   Sharded --start_gather--> Gathering --finish_gather--> Gathered --release--> Sharded
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "comm/network.h"
#include "device/fold.h"
#include "device/side_stream.h"
#include "isoshard/precision.h"
#include "isoshard/unit_options.h"
#include "layout/cut.h"
#include "unit/charge.h"
#include "unit/copy_check.h"
#include "unit/description.h"
#include "unit/parameter.h"
#include "unit/tree_progress.h"

namespace isoshard {

enum class Residence : std::uint8_t { Sharded, Gathering, Gathered };

// The same number on every rank, given when the ranks first agree on a unit.
using GroupId = std::int64_t;
inline constexpr GroupId kNoGroup = -1;

// In a list of dtypes by parameter, one that has no gradient.
inline constexpr at::ScalarType kUnused = at::ScalarType::Undefined;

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

  // What it does. In reproducible mode it synchronises, whatever it is asked.
  const Behaviour& behaviour() const { return behaviour_; }
  const Behaviour& asked_behaviour() const { return asked_behaviour_; }
  void set_behaviour(const Behaviour& asked);
  bool is_asked_to_wait() const {
    return is_reproducible_ && !(asked_behaviour_.sync_gradients && asked_behaviour_.sync_replicas);
  }

  // Rule 7 of docs/numerics.md. `set_tree` must follow.
  void make_reproducible();
  bool is_reproducible() const { return is_reproducible_; }

  // In reproducible mode, the left fold is a tree too. Otherwise it needs no count, and its progress is null.
  bool follows_tree() const { return tree_progress_ != nullptr; }
  TreeProgress* tree_progress() const { return tree_progress_.get(); }
  const ReductionTree& tree() const;
  TreeState& tree_state() const { return *tree_state_; }
  void set_tree(const std::shared_ptr<TreeProgress>& progress);
  // In this turn, a branch is dealt to this rank alone. It may also be one that goes on in the next.
  bool folds_own_branch() const { return behaviour_.turn && behaviour_.turn->team == 1 && behaviour_.turn->branch > 1; }
  bool defers_exchange() const { return folds_own_branch() && !behaviour_.turn->ends_branch; }

  bool is_replicated() const { return strategy_ == Strategy::Replicate; }
  Residence residence() const { return residence_; }
  ParameterStore& store() const { return *store_; }
  const std::vector<std::shared_ptr<Parameter>>& parameters() const { return parameters_; }
  c10::Device device() const;
  bool is_offloaded() const;
  Waiter waiter() const { return is_offloaded() ? Waiter::Host : Waiter::Stream; }
  FoldRule fold_rule() const;
  // Of all its parameters, whole, in their compute dtypes.
  std::int64_t compute_bytes() const { return compute_bytes_; }
  bool is_trained() const;
  int rank() const { return rank_; }
  int ranks() const { return ranks_; }
  int replicas() const { return placement_.replicas; }
  // How many neighbouring ranks divide a gradient between them.
  int owners() const { return ranks_ / replicas(); }
  // How gradients of these dtypes are cut.
  std::vector<Extent> extents_for(const std::vector<at::ScalarType>& dtypes) const;
  Layout layout_for(const std::vector<at::ScalarType>& dtypes) const;
  // This rank's flat shards of them, as `cut` divides those among the replicas.
  Layout layout_among_replicas(const std::vector<at::ScalarType>& dtypes) const;
  Cut cut() const;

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
  // accelerator only if the host `may_wait`.
  bool is_stale() const;
  void watch_values(bool may_wait = false);

  // Call it when a script gets the copies. On an accelerator, a write that `store_writes` misses then fails on the
  // device, at the forward's end or at `release`.
  void watch_copies(bool for_forward = false);

  // Replicas stay alike through an optimizer's step. Any other change to the stored values puts that in doubt, until
  // the ranks have compared them.
  bool has_replicas() const { return is_replicated() ? ranks_ > 1 : replicas() > 1; }
  void note_changes(bool are_from_step);
  bool should_compare_replicas();
  void note_replicas_agree() { replicas_may_differ_ = false; }

  // As of the last refresh.
  Description describe() const;
  std::uint64_t signature();

  // Collective unless the unit is replicated. The unit's state does not change. Unless the host is the `waiter`, an
  // offloaded unit's shards must stay as they are until the host has waited for the stream.
  Work start_all_gather(Network& network, SideStream& stream, Waiter waiter);

  void start_gather(Work work);
  // All ranks must keep a team copy, and drop it, at the same point. In between, `start_all_gather` gathers from it.
  void finish_gather(bool keeps_team_copy = false);
  void release();
  void drop_team_copy() { team_copy_.reset(); }
  bool has_team_copy() const { return team_copy_.defined(); }
  bool has_arrived() const { return arrival_.is_complete(); }

  // The user has asked for this copy to last. `release` ends that.
  void hold(bool is_held) { is_held_ = is_held; }
  bool is_held() const { return is_held_; }

  // A replicated unit shows its stored parameters between forward and backward, while it stays gathered.
  void show_gathered();
  void show_stored();
  // For a unit that goes on showing its copies to the script, whose `.grad` must not hide the stored ones'.
  void show_outside_calls();

  // Throws if a backward through it would train a table that each rank renorms on its own.
  void require_trainable() const;

  // Copies what the user wrote to the gathered parameters into the stored ones. If a sharded unit was written to,
  // returns a fingerprint of the result, which every rank must have alike.
  std::optional<std::uint64_t> store_writes(bool ends_forward = false);
  bool has_written_parameter() const;
  bool has_assembled_parameter() const;
  bool shares_memory_with(const at::Tensor& tensor) const;

  // Returns whether there were any in this unit's tables.
  bool widen_lookups(const std::vector<at::Tensor>& outputs, internals::Sequence since);

  bool awaits_gradients(const internals::GraphTask& task) const;

  // What autograd has brought, by parameter. Every term leaves through here, so that a ledger sees each once.
  std::vector<at::Tensor> take_local_gradients();
  // The same, added to what was kept while synchronisation was off, and in `cut_shape`.
  std::vector<at::Tensor> take_terms();
  std::vector<TermFingerprints> take_term_fingerprints() { return std::exchange(term_fingerprints_, {}); }

 private:
  void rebuild(const std::vector<StoredParameter>& stored);
  Work all_gather_shards(Communicator& communicator) const;
  Work all_gather_team_copy(Communicator& team) const;
  at::Tensor wait_for_gather();
  void keep_team_copy(const at::Tensor& whole);
  void validate(const StoredParameter& stored) const;
  void validate(const Turn& turn) const;

  std::string name_;
  GroupId id_ = kNoGroup;
  UnitStats stats_;
  std::vector<TermFingerprints> term_fingerprints_;
  std::shared_ptr<const Meter> meter_;  // From its first gather between ranks.
  GradientTaps::Gate gate_;
  Share share_;
  std::shared_ptr<ParameterStore> store_;
  Strategy strategy_;
  Precision precision_;
  Placement placement_;
  Behaviour behaviour_;
  Behaviour asked_behaviour_;
  bool is_reproducible_ = false;
  std::shared_ptr<TreeProgress> tree_progress_;
  std::shared_ptr<TreeState> tree_state_;
  int rank_;
  int ranks_;

  std::vector<std::shared_ptr<Parameter>> parameters_;
  bool is_adopted_ = true;
  std::int64_t replacements_before_rebuild_ = 0;
  Layout layout_;
  mutable std::map<std::vector<at::ScalarType>, Layout> gradient_layouts_;
  std::unique_ptr<Communicator> alone_ = make_solo_communicator();
  std::int64_t compute_bytes_ = 0;
  std::optional<std::uint64_t> signature_;

  Residence residence_ = Residence::Sharded;
  Work arrival_;
  bool is_held_ = false;
  at::Tensor kept_whole_;  // What every gather fills, under `keep_gathered_memory`.
  at::Tensor team_copy_;   // This rank's parcel of it.
  Layout team_layout_{{}, 1};
  std::int64_t changes_at_gather_ = 0;
  std::vector<std::uint64_t> watched_values_;
  CopyCheck copy_check_;
  bool is_shown_outside_calls_ = false;

  std::optional<std::int64_t> changes_seen_;
  bool replicas_may_differ_ = false;
  std::uint64_t forwards_in_doubt_ = 0;

  // A signal's handler can interrupt the store as it changes from one to the other.
  enum class Showing : std::uint8_t { Stored, Unknown, Gathered };
  Showing showing_ = Showing::Stored;
};

using GroupRef = std::shared_ptr<ParameterGroup>;

}  // namespace isoshard
