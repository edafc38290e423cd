// A parameter group, with its place in a model and on a mesh, who is using it, and what to prefetch after it.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "comm/network.h"
#include "unit/parameter_group.h"

namespace isoshard {

class BackwardPass;
class Mesh;
class ScheduledGroup;

// How many bytes of parameters are fetched early, and how many of gradients wait. Small units go in buckets, so that
// ranks wait for each other less often. In shared memory nothing overlaps, and a bucket that outgrows the cache costs
// more than that.
inline std::int64_t bucket_bytes(const Network& network) {
  return network.threshold(network.works_in_background() ? 4 << 20 : 512 << 10);
}

class Lookahead {
 public:
  // Where transfers overlap with computing, one unit is worth fetching however large it is.
  explicit Lookahead(const Network& network)
      : takes_any_(network.works_in_background()), most_bytes_(bucket_bytes(network)) {}

  bool takes(const ParameterGroup& group) {
    bytes_ += group.compute_bytes();
    return std::exchange(takes_any_, false) || (bytes_ <= most_bytes_ && ++groups_ <= kMostGroups);
  }

 private:
  static constexpr int kMostGroups = 8;

  bool takes_any_;
  std::int64_t most_bytes_;
  std::int64_t bytes_ = 0;
  int groups_ = 0;
};

// What follows a group.
struct PrefetchOrder {
  // The one that was gathered next, the last time.
  std::weak_ptr<ScheduledGroup> successor;
  // A hash of all that were gathered in the last forward whose first round was for it.
  std::uint64_t path = 0;
  // What the user has named.
  std::vector<std::weak_ptr<ScheduledGroup>> in_forward;
  std::vector<std::weak_ptr<ScheduledGroup>> in_backward;
};

// Whether a group's shards stay as they are between a prefetch and its forward. A momentum encoder's do not.
//
//   Untried --begin_trial--> OnTrial --judge--> Trusted or Never
class PrefetchTrust {
 public:
  bool is_untried() const { return state_ == State::Untried; }
  bool is_trusted() const { return state_ == State::Trusted; }
  bool is_lost() const { return state_ == State::Never; }

  // It is watched from now on, and the ranks will compare notes before they use it.
  void begin_trial(std::uint64_t forward) {
    state_ = State::OnTrial;
    watched_in_ = forward;
  }
  bool end_watch(std::uint64_t forward) { return std::exchange(watched_in_, 0) == forward; }

  void judge(bool was_watched_by_all, bool was_stale_on_any) {
    if (was_stale_on_any) state_ = State::Never;
    if (was_watched_by_all && !is_lost()) state_ = State::Trusted;
  }

 private:
  enum class State : std::uint8_t { Untried, OnTrial, Trusted, Never };

  State state_ = State::Untried;
  std::uint64_t watched_in_ = 0;
};

// How a bucket's gradients have come in earlier backwards. It may be exchanged as soon as they are all in, unless more
// could follow. Only a nested backward brings those, and the graph does not show one.
//
//   Untried --end_backward--> Once --note_repeat--> Repeated
class Arrivals {
 public:
  bool is_trusted() const { return state_ == State::Once; }
  bool are_nested() const { return are_nested_; }

  void note_nested() { are_nested_ = true; }
  void note_repeat() { state_ = State::Repeated; }
  void end_backward() { state_ = state_ == State::Untried ? State::Once : state_; }

 private:
  enum class State : std::uint8_t { Untried, Once, Repeated };

  State state_ = State::Untried;
  bool are_nested_ = false;
};

using ScheduledRef = std::shared_ptr<ScheduledGroup>;

// Units that were linked together have the same one.
struct Model {
  std::vector<std::shared_ptr<Mesh>> meshes;
};

enum class LateWrites : std::uint8_t { Unknown, Absent, Present };

class ScheduledGroup final : public ParameterGroup {
 public:
  template <typename... Arguments>
  explicit ScheduledGroup(std::shared_ptr<Mesh> mesh, Arguments&&... arguments)
      : ParameterGroup(std::forward<Arguments>(arguments)...), mesh_(std::move(mesh)) {}

  const std::shared_ptr<Mesh>& mesh() const { return mesh_; }

  // A sibling is another of the model's groups on the same mesh.
  void join(std::shared_ptr<const Model> model, bool is_in_root, bool has_siblings) {
    model_ = std::move(model);
    is_in_root_ = is_in_root;
    has_siblings_ = has_siblings;
  }
  const Model& model() const { return *model_; }
  bool is_related_to(const ScheduledGroup& other) const { return model_ == other.model_; }
  bool is_in_root() const { return is_in_root_; }
  bool has_siblings() const { return has_siblings_; }

  // A forward and a backward on another thread must not take the gathered memory from each other.
  void begin_call() { ++running_calls_; }
  void end_call() { --running_calls_; }
  bool is_running() const { return running_calls_ > 0; }
  void set_backward(const BackwardPass* backward) { backward_ = backward; }
  const BackwardPass* backward() const { return backward_; }
  bool is_in_use() const { return is_running() || backward_ != nullptr; }

  // Calls that a reentrant checkpoint will run again during the backward.
  int calls_to_recompute() const { return calls_to_recompute_; }
  void expect_recomputation() { ++calls_to_recompute_; }
  void note_recomputation() { calls_to_recompute_ = std::max(0, calls_to_recompute_ - 1); }
  void forget_recomputations() { calls_to_recompute_ = 0; }

  // A gathered copy is trusted within the outermost forward that made it, or when the user asked to hold it.
  // Otherwise the shards may have changed, and no version counter can tell: `.data` writes bypass it.
  void note_gathered_in(std::uint64_t forward) { gathered_in_ = forward; }
  bool was_gathered_in(std::uint64_t forward) const { return gathered_in_ == forward; }

  // Under HSDP: whether the stored tensors are still those that the replicas last compared.
  bool were_replicas_compared() const { return replicas_compared_at_ == count_replacements(); }
  void note_replicas_compared() { replicas_compared_at_ = count_replacements(); }
  void forget_replica_check() { replicas_compared_at_.reset(); }

  // Whether its offloaded shards have changed between their gather and the end of an outermost forward.
  LateWrites& late_writes() { return late_writes_; }

  PrefetchOrder& order() { return order_; }
  PrefetchTrust& trust() { return trust_; }

  // A bucket is one of several groups of a replicated unit.
  void make_bucket() { is_bucket_ = true; }
  bool is_bucket() const { return is_bucket_; }
  Arrivals& arrivals() { return arrivals_; }

 private:
  std::shared_ptr<Mesh> mesh_;
  std::shared_ptr<const Model> model_ = std::make_shared<Model>(Model{{mesh_}});
  bool is_in_root_ = false;
  bool has_siblings_ = false;

  int running_calls_ = 0;
  const BackwardPass* backward_ = nullptr;
  int calls_to_recompute_ = 0;
  std::uint64_t gathered_in_ = 0;
  std::optional<std::int64_t> replicas_compared_at_;
  LateWrites late_writes_ = LateWrites::Unknown;
  PrefetchOrder order_;
  PrefetchTrust trust_;
  bool is_bucket_ = false;
  Arrivals arrivals_;
};

}  // namespace isoshard
