// What the engine needs from autograd and storage beyond torch's public API. A new torch release breaks this file,
// its namesake in the bindings, and comm/c10d/process_group.cc, and no other.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

namespace isoshard::internals {

using Node = torch::autograd::Node;
using NodeRef = std::shared_ptr<Node>;

// Each thread numbers its autograd nodes as it makes them, and a backward runs them from the highest number down.
// Nodes that only collect a leaf's gradient have no place in that order: they run as soon as they can.
using Sequence = std::uint64_t;
inline constexpr Sequence kUnordered = std::numeric_limits<Sequence>::max();

Sequence next_sequence();
std::uint64_t this_thread();

// True in the forward of a custom autograd function, such as a reentrant checkpoint's first pass.
bool in_custom_forward();

bool in_backward();

// Of the backward that this thread is running. A nested one has its own.
int backward_id();

// Whether the graph behind these has a node that `run_before` or `divert_gradient` was given.
bool reaches_our_hooks(const std::vector<at::Tensor>& outputs);

// Autograd runs a node on the stream that was current when it was made, and ours last from step to step.
void move_to_stream(Node& node, c10::Stream stream);

// The backward that this thread is running. It must not outlive that backward.
class GraphTask {
 public:
  struct Entry {
    std::uint64_t thread;
    Sequence sequence;
    Node* node;
  };

  GraphTask();

  // False inside a nested backward.
  bool is_current() const;
  int id() const { return id_; }
  bool keeps_graph() const { return keeps_graph_; }
  bool will_run(const Node* node) const;
  // As `torch.autograd.grad` does, which adds nothing to any `.grad`.
  bool returns_gradients() const;

  // By thread, then by sequence.
  std::vector<Entry> nodes() const;

  // How the graph feeds a node that only collects a gradient.
  struct Feed {
    Sequence last_to_run = kUnordered;
    // If all that feed it are embedding lookups, the rows that they looked up.
    std::optional<std::int64_t> lookup_rows = 0;
  };
  using Feeds = std::unordered_map<const Node*, Feed>;
  Feeds feeds() const;

  // The node that this thread is running, or `kUnordered`.
  static Sequence running();

  // If the backward fails, the callback is destroyed without a call.
  static void at_end(std::function<void()> callback);

 private:
  int id_;
  bool keeps_graph_;
  const void* nodes_;
  const void* plan_;
};

// The nodes numbered `since` or later through which a gradient for `output` can enter the graph.
std::vector<GraphTask::Entry> entries_of(const at::Tensor& output, Sequence since);

void run_before(Node& node, std::function<void()> hook);

// The node that would add to the leaf's `.grad`.
NodeRef accumulator_of(const at::Tensor& leaf);
// Some operators, such as `set_`, make a leaf forget it.
bool has_accumulator(const at::Tensor& leaf, const Node& node);

// Offers the node's incoming gradient, which may be undefined, to `take`, after users' hooks have seen it. If that
// returns true, the node gets none, and an accumulator that gets none runs no hook that follows accumulation.
void divert_gradient(Node& node, std::function<bool(const at::Tensor&)> take);

// The hooks that users have put on the node, to follow it. They expect to find the gradient in `.grad`.
bool has_post_hooks(const Node& accumulator);
void run_post_hooks(Node& accumulator, const at::Tensor& gradient);
bool has_accumulator_hooks(const at::Tensor& leaf);

// Gives the leaf an accumulator that leaves its `.grad` alone. It hands each gradient to `route`, and passes what that
// returns on to the accumulator of whichever leaf `pass_on_to` last named. It leaves its hooks to `run_post_hooks`.
NodeRef replace_accumulator(const at::Tensor& leaf, std::function<at::Tensor(const at::Tensor&)> route);
void pass_on_to(Node& accumulator, const at::Tensor& leaf);

// Makes `output` a function of those `inputs` that require a gradient. `backward` gives one for each input.
using Backward = std::function<std::vector<at::Tensor>(const at::Tensor& gradient)>;
void set_history(const at::Tensor& output, const std::vector<at::Tensor>& inputs, Backward backward);

// A tensor of zeros that takes no memory, and whose node sums gradients in `dtype` and passes them on to the leaf.
at::Tensor make_sink(const at::Tensor& leaf, at::ScalarType dtype);
Node& node_of(const at::Tensor& sink);

// Whether a user wants to see the leaf's whole gradient: through a hook, or as a result of `autograd.grad`.
bool is_gradient_watched(Node& accumulator);

// Finds the embedding lookups numbered `since` or later that lead to the outputs. Where `sink_for` gives a sink for
// the table's accumulator, the lookup's backward will run in the sink's dtype and feed the sink.
void redirect_lookups(const std::vector<at::Tensor>& outputs, Sequence since,
                      const std::function<at::Tensor(const Node*)>& sink_for);

// A tensor whose storage is empty, and which keeps that storage and its version counter as memory comes and goes.
at::Tensor make_unbacked(at::IntArrayRef shape, at::IntArrayRef strides, at::TensorOptions options);

// Another tensor on the same memory.
at::Tensor counting_data_writes(const at::Tensor& tensor);

// Counts the in-place operators on a tensor. For one from either function above, those through its `.data` count too.
std::int64_t count_writes(const at::Tensor& tensor);

// NumPy keeps a bare pointer, and says so on the storage.
bool is_exported(const at::Tensor& tensor);

void attach_memory(const at::Tensor& unbacked, const at::Tensor& memory);
// For such a tensor or a view of one, an alias that `detach_memory` leaves alone. Otherwise undefined.
at::Tensor alias_of_attached_memory(const at::Tensor& tensor);

// Reading the tensor, or any view of it, then throws `error_message` where it would have crashed.
// With `keeps_size`, views can still be made, so that they do not fail first with an error about bounds.
void detach_memory(const at::Tensor& unbacked, bool keeps_size, const std::string& error_message);

// A tensor's version counter, which can be read after the tensor is gone.
class Version {
 public:
  Version() = default;
  explicit Version(const at::Tensor& tensor) : counter_(tensor.unsafeGetTensorImpl()->version_counter()) {}
  std::int64_t now() const { return counter_.enabled() ? counter_.current_version() : 0; }

 private:
  c10::VariableVersion counter_{c10::VariableVersion::DISABLED};
};

// Hides the engine's own operators from autograd, inference mode and dispatch modes. Selective checkpointing, for
// one, counts operators, and the engine runs different ones in a forward and in its recomputation.
class QuietScope {
 public:
  QuietScope();
  ~QuietScope();

 private:
  struct Guards;
  std::unique_ptr<Guards> guards_;
};

}  // namespace isoshard::internals
