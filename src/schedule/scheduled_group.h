// A parameter group, with its place in a model and on a mesh, and who is using it.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "schedule/prefetch.h"
#include "unit/parameter_group.h"

namespace isoshard {

class BackwardPass;
class Mesh;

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
};

}  // namespace isoshard
