// A unit's parameters, and whether they are gathered. It does what it is told: the passes decide when.
//
//   Sharded --start_gather--> Gathering --finish_gather--> Gathered --release--> Sharded
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "comm/communicator.h"
#include "device/fold.h"
#include "device/side_stream.h"
#include "isoshard/precision.h"
#include "isoshard/unit_options.h"
#include "unit/description.h"
#include "unit/parameter.h"

namespace isoshard {

enum class Residence : std::uint8_t { Sharded, Gathering, Gathered };

// The same number on every rank, given when the ranks first agree on a unit.
using GroupId = std::int64_t;
inline constexpr GroupId kNoGroup = -1;

// In a list of dtypes by parameter, one that has no gradient.
inline constexpr at::ScalarType kUnused = at::ScalarType::Undefined;

class ParameterGroup;
using GroupRef = std::shared_ptr<ParameterGroup>;

// Whether the shards stay as they are between a prefetch and the unit's turn. A momentum encoder's do not.
enum class Prefetching : std::uint8_t {
  Untried,
  OnTrial,  // It is being watched, and the ranks will meet to compare notes before they use it.
  Trusted,
  Never,
};

// What the forward and backward passes remember about a unit.
struct Schedule {
  GroupId id = kNoGroup;

  // Units that were linked together have the same model. Only a root may have nested units.
  std::shared_ptr<const void> model;
  bool has_nested_units = false;

  // The unit that was gathered next, the last time.
  std::weak_ptr<ParameterGroup> successor;
  // What the user asked to have prefetched.
  std::vector<std::weak_ptr<ParameterGroup>> forward_prefetch;
  std::vector<std::weak_ptr<ParameterGroup>> backward_prefetch;

  // A gathered copy is trusted within the outermost forward that made it, or when the user asked to hold it.
  // Otherwise the shards may have changed, and no version counter can tell: `.data` writes bypass it.
  std::uint64_t gathered_in_forward = 0;
  bool is_held = false;

  Prefetching prefetching = Prefetching::Untried;
  std::uint64_t watched_in_forward = 0;

  // Under HSDP, what `ParameterGroup::count_replacements` was when the replicas were last compared.
  std::optional<std::int64_t> replicas_compared_at;

  int running_calls = 0;
  // The backward that is using the unit, which a forward on another thread must not disturb.
  const void* backward = nullptr;

  // Calls that a reentrant checkpoint will run again during the backward.
  int calls_to_recompute = 0;
};

class ParameterGroup {
 public:
  ParameterGroup(std::string name, std::shared_ptr<ParameterStore> store, Strategy strategy, Precision precision,
                 Placement placement, int rank, int ranks);

  std::string name;
  Schedule schedule;
  UnitStats stats;
  GradientTaps::Gate gate;
  std::function<std::vector<std::string>(const std::string& purpose, const std::string& message)> share;

  const Behaviour& behaviour() const { return behaviour_; }
  void set_behaviour(const Behaviour& behaviour);

  bool is_replicated() const { return strategy_ == Strategy::Replicate; }
  bool is_in_use() const { return schedule.running_calls > 0 || schedule.backward != nullptr; }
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
  Layout layout_for(const std::vector<at::ScalarType>& dtypes) const { return {extents_for(dtypes), owners()}; }

  // Catches up with the store. If the parameters changed in kind, the unit is released first.
  void refresh();
  // Catches up with freezing and thawing alone, which is safe between a forward and its backward.
  void follow_freezing();

  // Grows when the stored tensors are replaced.
  std::int64_t count_replacements() const;
  std::vector<std::uint64_t> fingerprint_shards() const;

  // Whether the stored values have changed since the gather that is under way or done, or else since `watch_values`.
  // It sees what moves a version counter. On the CPU, from `watch_values` until a gather ends, it sees any change.
  bool is_stale() const;
  void watch_values();

  // As of the last refresh.
  Description describe() const;
  std::uint64_t signature();

  // Collective unless the unit is replicated. The unit's state does not change.
  Transfer start_all_gather(Communicator& transport, SideStream& stream);

  void start_gather(Transfer transfer);
  // All ranks must keep a team copy, and drop it, at the same point. In between, `start_all_gather` gathers from it.
  void finish_gather(bool keeps_team_copy = false);
  void release();
  void drop_team_copy() { team_copy_.reset(); }

  // A replicated unit shows its stored parameters between forward and backward, while it stays gathered.
  void show_gathered();
  void show_stored();

  // Copies what the user wrote to the gathered parameters into the stored ones. If a sharded unit was written to,
  // returns a fingerprint of the result, which every rank must have alike.
  std::optional<std::uint64_t> store_writes(bool ends_forward = false);
  bool has_written_parameter() const;
  bool has_assembled_parameter() const;
  bool shares_memory_with(const at::Tensor& tensor) const;

  // Returns whether there were any in this unit's tables.
  bool widen_lookups(const std::vector<at::Tensor>& outputs, internals::Sequence since);

  bool awaits_gradients(const internals::GraphTask& task) const;

 private:
  void rebuild(const std::vector<StoredParameter>& stored);
  Transfer all_gather_shards(Communicator& transport) const;
  void keep_team_copy(const at::Tensor& whole);
  void validate(const StoredParameter& stored) const;
  std::int64_t count_changes() const;

  std::shared_ptr<ParameterStore> store_;
  Strategy strategy_;
  Precision precision_;
  Placement placement_;
  Behaviour behaviour_;
  int rank_;
  int ranks_;

  std::vector<std::shared_ptr<Parameter>> parameters_;
  bool is_adopted_ = true;
  std::int64_t replacements_before_rebuild_ = 0;
  Layout layout_;
  std::int64_t compute_bytes_ = 0;
  std::optional<std::uint64_t> signature_;

  Residence residence_ = Residence::Sharded;
  Transfer arrival_;
  at::Tensor team_copy_;  // This rank's parcel of it.
  int team_ = 0;
  std::int64_t changes_at_gather_ = 0;
  std::vector<std::uint64_t> watched_values_;

  // A signal's handler can interrupt the store as it changes from one to the other.
  enum class Showing : std::uint8_t { Stored, Unknown, Gathered };
  Showing showing_ = Showing::Stored;
};

}  // namespace isoshard
