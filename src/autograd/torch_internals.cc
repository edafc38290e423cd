#include "autograd/torch_internals.h"

#include <ATen/SequenceNumber.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <ATen/record_function.h>
#include <c10/core/AutogradState.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/functions/basic_ops.h>
#include <torch/csrc/autograd/generated/Functions.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>

#include <algorithm>
#include <deque>
#include <unordered_set>

namespace isoshard::internals {
namespace {

namespace autograd = torch::autograd;

using Plan = std::unordered_map<Node*, autograd::GraphTask::ExecInfo>;
using NodeSet = std::unordered_set<Node*>;

// Torch held nodes by `shared_ptr`, and later by `intrusive_ptr`.
using TorchNodeRef = decltype(autograd::Edge::function);

template <typename Derived, typename Ref = TorchNodeRef, typename... Arguments>
Ref make_node(Arguments&&... arguments) {
  if constexpr (std::is_same_v<Ref, std::shared_ptr<Node>>) {
    return std::make_shared<Derived>(std::forward<Arguments>(arguments)...);
  } else {
    return c10::make_intrusive<Derived>(std::forward<Arguments>(arguments)...);
  }
}

NodeRef shared(TorchNodeRef node) {
  const auto owner = std::make_shared<TorchNodeRef>(std::move(node));
  return {owner, owner->get()};
}

// Any holder beyond those that are expected is a node that may yet change the gradient in place.
at::Tensor unshared(const at::Tensor& gradient, std::size_t expected_holders) {
  const bool is_shared = gradient.defined() && !autograd::impl::is_tensor_stealable(gradient, expected_holders);
  return is_shared ? gradient.clone() : gradient;
}

// Takes a hook's place in a node's list for one call, in which it does nothing and gives the place back. The list
// itself cannot change while autograd goes through it.
template <typename Base, typename... Rest>
class Skipped final : public Base {
 public:
  using List = std::vector<std::unique_ptr<Base>>;

  static void skip(List& list, std::size_t place) {
    list[place] = std::make_unique<Skipped>(list, std::move(list[place]));
  }
  // A backward that fails may not reach them.
  static void restore(List& list) {
    for (std::unique_ptr<Base>& hook : list) {
      if (auto* const skipped = dynamic_cast<Skipped*>(hook.get())) hook = std::move(skipped->hook_);
    }
  }

  Skipped(List& list, std::unique_ptr<Base> hook) : list_(list), hook_(std::move(hook)) {}

  autograd::variable_list operator()(const autograd::variable_list& gradients, Rest... /*rest*/) override {
    std::unique_ptr<Base>& place = *std::ranges::find(list_, this, &std::unique_ptr<Base>::get);
    const std::unique_ptr<Base> self = std::exchange(place, std::move(hook_));
    return gradients;
  }

 private:
  List& list_;
  std::unique_ptr<Base> hook_;
};
using SkippedPreHook = Skipped<autograd::FunctionPreHook>;
using SkippedPostHook = Skipped<autograd::FunctionPostHook, const autograd::variable_list&>;

// An accumulator runs the leaf's post-accumulate hooks even when it has nothing to add. This puts them back afterwards.
class HeldHooks final : public autograd::FunctionPostHook {
 public:
  explicit HeldHooks(Node& node) : node_(node) {}

  void hold() { hooks_ = std::move(node_.tensor_post_acc_grad_hooks()); }

  autograd::variable_list operator()(const autograd::variable_list& outputs,
                                     const autograd::variable_list& /*inputs*/) override {
    if (hooks_) node_.tensor_post_acc_grad_hooks() = std::move(hooks_);
    return outputs;
  }

 private:
  Node& node_;
  std::unique_ptr<autograd::PostAccumulateGradHook> hooks_;
};

// Stock DDP's hooks are lambdas, which it looks for by their addresses.
bool is_users_post_hook(const std::unique_ptr<autograd::FunctionPostHook>& hook) {
  return dynamic_cast<HeldHooks*>(hook.get()) == nullptr &&
         dynamic_cast<autograd::utils::LambdaPostHook*>(hook.get()) == nullptr;
}

void skip_post_hooks(Node& node) {
  SkippedPostHook::restore(node.post_hooks());
  for (std::size_t place = 0; place < node.post_hooks().size(); ++place) {
    if (is_users_post_hook(node.post_hooks()[place])) SkippedPostHook::skip(node.post_hooks(), place);
  }
}

class RouteGradient final : public autograd::AccumulateGrad {
 public:
  RouteGradient(const at::Tensor& leaf, std::function<at::Tensor(const at::Tensor&)> route)
      : AccumulateGrad(leaf), route_(std::move(route)) {
    add_next_edge({});
  }

  std::string name() const override { return "isoshard::RouteGradient"; }
  autograd::variable_list apply(autograd::variable_list&& gradients) override {
    skip_post_hooks(*this);
    return {route_(unshared(gradients.front(), 1))};
  }

 private:
  std::function<at::Tensor(const at::Tensor&)> route_;
};

class History final : public Node {
 public:
  explicit History(Backward backward) : backward_(std::move(backward)) {}

  std::string name() const override { return "isoshard::ExchangeBackward"; }
  autograd::variable_list apply(autograd::variable_list&& gradients) override { return backward_(gradients.front()); }

 private:
  Backward backward_;
};

// `.data` gives each alias a version counter of its own, which nothing else can read. These aliases share one.
class UnbackedTensor final : public c10::TensorImpl {
 public:
  explicit UnbackedTensor(const at::Tensor& empty)
      : TensorImpl(c10::Storage(empty.storage()), empty.key_set(), empty.dtype()) {}

  std::int64_t writes() const { return version_counter().current_version() + data_version_.current_version(); }

  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(const c10::VariableVersion& version,
                                                         bool allows_metadata_change) const override {
    const bool is_new = version.enabled() && version.unique() && &version != &version_counter();
    return TensorImpl::shallow_copy_and_detach(is_new ? data_version_ : version, allows_metadata_change);
  }

  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(c10::VariableVersion&& version,
                                                         bool allows_metadata_change) const override {
    return shallow_copy_and_detach(std::as_const(version), allows_metadata_change);
  }

 private:
  c10::VariableVersion data_version_{0};
};

class Hook final : public autograd::FunctionPreHook {
 public:
  explicit Hook(std::function<void(autograd::variable_list&)> body) : body_(std::move(body)) {}

  autograd::variable_list operator()(const autograd::variable_list& incoming) override {
    autograd::variable_list gradients = incoming;
    body_(gradients);
    return gradients;
  }

 private:
  std::function<void(autograd::variable_list&)> body_;
};

bool is_users_pre_hook(const std::unique_ptr<autograd::FunctionPreHook>& hook) {
  return dynamic_cast<Hook*>(hook.get()) == nullptr;
}

bool has_node_hooks(const Node& node) {
  return has_post_hooks(node) || std::ranges::any_of(node.pre_hooks(), is_users_pre_hook);
}

void let_go_of_storage(void* owner) { delete static_cast<c10::Storage*>(owner); }

bool is_lookup(const Node& node) { return typeid(node) == typeid(autograd::generated::EmbeddingBackward0); }

// An empty plan means that the whole graph runs.
bool plan_runs(const Plan* plan, const Node* node) {
  if (plan == nullptr || plan->empty()) return true;
  const auto entry = plan->find(const_cast<Node*>(node));
  return entry != plan->end() && entry->second.needed_;
}

// Torch 2.10 can make a storage throw on access but has no way back. An explicit instantiation may name a private
// member, which gives one that works in every release.
bool& throws_on_access(c10::StorageImpl& storage);

template <bool c10::StorageImpl::*Flag>
struct ThrowFlag {
  friend bool& throws_on_access(c10::StorageImpl& storage) { return storage.*Flag; }
};
template struct ThrowFlag<&c10::StorageImpl::throw_on_immutable_data_ptr_>;

c10::Stream& stream_of(autograd::InputMetadata& input);

template <c10::Stream autograd::InputMetadata::*Member>
struct InputStream {
  friend c10::Stream& stream_of(autograd::InputMetadata& input) { return input.*Member; }
};
template struct InputStream<&autograd::InputMetadata::stream_>;

}  // namespace

Sequence next_sequence() { return at::sequence_number::peek(); }
std::uint64_t this_thread() { return at::RecordFunction::currentThreadId(); }

// A custom function turns both kinds of differentiation off, and `no_grad` only one.
bool in_custom_forward() {
  const c10::AutogradState& state = c10::AutogradState::get_tls_state();
  return !state.get_grad_mode() && !state.get_fw_grad_mode() && !state.get_inference_mode();
}

bool in_backward() { return backward_id() != -1; }
int backward_id() { return autograd::get_current_graph_task_id(); }

bool reaches_our_hooks(const std::vector<at::Tensor>& outputs) {
  NodeSet seen;
  std::deque<Node*> nearest_first;
  const auto visit = [&](Node* node) {
    if (node != nullptr && seen.insert(node).second) nearest_first.push_back(node);
  };
  for (const at::Tensor& output : outputs) visit(output.grad_fn().get());
  for (; !nearest_first.empty(); nearest_first.pop_front()) {
    if (!std::ranges::all_of(nearest_first.front()->pre_hooks(), is_users_pre_hook)) return true;
    for (const autograd::Edge& edge : nearest_first.front()->next_edges()) visit(edge.function.get());
  }
  return false;
}

void move_to_stream(Node& node, c10::Stream stream) {
  if (node.num_inputs() == 0 || node.input_metadata(0).device() != stream.device()) return;
  stream_of(const_cast<autograd::InputMetadata&>(node.input_metadata(0))) = stream;
}

GraphTask::GraphTask()
    : id_(autograd::get_current_graph_task_id()),
      keeps_graph_(autograd::get_current_graph_task_keep_graph()),
      nodes_(autograd::get_current_graph_task_nodes_in_graph()),
      plan_(autograd::get_current_graph_task_exec_info()) {}

bool GraphTask::is_current() const { return autograd::get_current_graph_task_id() == id_; }

bool GraphTask::will_run(const Node* node) const {
  return static_cast<const NodeSet*>(nodes_)->contains(const_cast<Node*>(node)) &&
         plan_runs(static_cast<const Plan*>(plan_), node);
}

bool GraphTask::returns_gradients() const {
  const auto* const plan = static_cast<const Plan*>(plan_);
  return plan != nullptr && std::ranges::any_of(*plan, [](auto& node) { return bool(node.second.captures_); });
}

std::vector<GraphTask::Entry> GraphTask::nodes() const {
  std::vector<Entry> entries;
  for (Node* node : *static_cast<const NodeSet*>(nodes_)) {
    if (node->sequence_nr() != kUnordered) entries.push_back({node->thread_id(), node->sequence_nr(), node});
  }
  std::ranges::sort(entries, {}, [](const Entry& entry) { return std::pair(entry.thread, entry.sequence); });
  return entries;
}

GraphTask::Feeds GraphTask::feeds() const {
  Feeds feeds;
  for (const Node* node : *static_cast<const NodeSet*>(nodes_)) {
    if (node->sequence_nr() == kUnordered) continue;
    for (const autograd::Edge& edge : node->next_edges()) {
      if (!edge.function || edge.function->sequence_nr() != kUnordered) continue;
      Feed& feed = feeds[edge.function.get()];
      feed.last_to_run = std::min(feed.last_to_run, node->sequence_nr());
      if (!feed.lookup_rows || !is_lookup(*node)) {
        feed.lookup_rows.reset();
        continue;
      }
      std::int64_t rows = 1;
      const c10::SymIntArrayRef shape = node->input_metadata(0).shape_as_dim_vector();
      for (const c10::SymInt& size : shape.slice(0, shape.size() - 1)) rows *= size.expect_int();
      *feed.lookup_rows += rows;
    }
  }
  return feeds;
}

Sequence GraphTask::running() {
  const auto node = autograd::get_current_node();
  return node ? node->sequence_nr() : kUnordered;
}

void GraphTask::at_end(std::function<void()> callback) {
  autograd::Engine::get_default_engine().queue_callback(std::move(callback));
}

std::vector<GraphTask::Entry> entries_of(const at::Tensor& output, Sequence since) {
  std::vector<GraphTask::Entry> entries;
  const auto add = [&](const at::TensorBase& tensor) {
    Node* node = tensor.grad_fn().get();
    if (node != nullptr && node->sequence_nr() >= since && node->sequence_nr() != kUnordered) {
      entries.push_back({node->thread_id(), node->sequence_nr(), node});
    }
  };
  if (!output.defined() || !output.requires_grad()) return entries;
  add(output);
  // If the caller changes a view in place, its gradient goes straight to the base and skips the view's node.
  if (output.is_view()) add(output._base());
  return entries;
}

void run_before(Node& node, std::function<void()> hook) {
  node.add_pre_hook(
      std::make_unique<Hook>([hook = std::move(hook)](autograd::variable_list& /*gradients*/) { hook(); }));
}

NodeRef accumulator_of(const at::Tensor& leaf) { return shared(autograd::impl::grad_accumulator(leaf)); }

bool has_accumulator(const at::Tensor& leaf, const Node& node) {
  return autograd::impl::try_get_grad_accumulator(leaf).get() == &node;
}

void divert_gradient(Node& node, std::function<bool(const at::Tensor&)> take) {
  auto divert = [&node, take = std::move(take), own_place = node.pre_hooks().size(),
                 held = static_cast<HeldHooks*>(nullptr)](autograd::variable_list& gradients) mutable {
    // Hooks that were registered after this one would find the gradient gone.
    auto& hooks = node.pre_hooks();
    for (std::size_t place = own_place + 1; place < hooks.size(); ++place) {
      if (!is_users_pre_hook(hooks[place])) continue;
      gradients = (*hooks[place])(gradients);
      SkippedPreHook::skip(hooks, place);
    }
    // Autograd and this hook each hold it once.
    if (take(unshared(gradients.front(), 2))) gradients.front().reset();
    if (gradients.front().defined()) return SkippedPostHook::restore(node.post_hooks());
    skip_post_hooks(node);
    if (!node.tensor_post_acc_grad_hooks()) return;
    if (held == nullptr) {
      node.post_hooks().insert(node.post_hooks().begin(), std::make_unique<HeldHooks>(node));
      held = static_cast<HeldHooks*>(node.post_hooks().front().get());
    }
    held->hold();
  };
  node.add_pre_hook(std::make_unique<Hook>(std::move(divert)));
}

bool has_post_hooks(const Node& accumulator) {
  return std::ranges::any_of(accumulator.post_hooks(), is_users_post_hook);
}

void run_post_hooks(Node& accumulator, const at::Tensor& gradient) {
  auto& hooks = accumulator.post_hooks();
  SkippedPostHook::restore(hooks);
  for (std::size_t place = 0; place < hooks.size(); ++place) {
    if (is_users_post_hook(hooks[place])) (*hooks[place])({}, {gradient});
  }
}

bool has_accumulator_hooks(const at::Tensor& leaf) {
  const auto node = autograd::impl::try_get_grad_accumulator(leaf);
  return node && has_node_hooks(*node);
}

NodeRef replace_accumulator(const at::Tensor& leaf, std::function<at::Tensor(const at::Tensor&)> route) {
  TorchNodeRef node = make_node<RouteGradient>(leaf, std::move(route));
  autograd::impl::set_grad_accumulator(leaf, decltype(autograd::AutogradMeta::grad_accumulator_)(node));
  return shared(std::move(node));
}

// Torch's own setter refuses once a graph uses the node, to keep topological numbers right. Those only let a backward
// skip nodes numbered below its inputs, and both accumulators are at zero.
void pass_on_to(Node& accumulator, const at::Tensor& leaf) {
  accumulator.next_edges().front() = leaf.defined() ? autograd::impl::gradient_edge(leaf) : autograd::Edge();
}

void set_history(const at::Tensor& output, const std::vector<at::Tensor>& inputs, Backward backward) {
  TorchNodeRef node = make_node<History>(std::move(backward));
  for (const at::Tensor& input : inputs) {
    node->add_next_edge(input.defined() && input.requires_grad() ? autograd::impl::gradient_edge(input)
                                                                 : autograd::Edge());
  }
  autograd::create_gradient_edge(const_cast<at::Tensor&>(output), std::move(node));
}

at::Tensor make_sink(const at::Tensor& leaf, at::ScalarType dtype) {
  const at::NoGradGuard no_grad;
  at::Tensor sink = at::zeros({}, at::TensorOptions().dtype(dtype).device(leaf.device())).expand(leaf.sizes());
  sink = sink.variable_data();  // Not a view, whose history autograd would rebuild.
  TorchNodeRef node = make_node<autograd::Identity>();
  node->set_sequence_nr(kUnordered);
  node->add_next_edge(autograd::impl::gradient_edge(leaf));
  autograd::create_gradient_edge(sink, std::move(node));
  return sink;
}

Node& node_of(const at::Tensor& sink) { return *sink.grad_fn(); }

bool is_gradient_watched(Node& accumulator) {
  if (!accumulator.tensor_pre_hooks().empty() || has_node_hooks(accumulator)) return true;
  const Plan* plan = autograd::get_current_graph_task_exec_info();
  if (plan == nullptr) return false;
  const auto entry = plan->find(&accumulator);
  return entry != plan->end() && entry->second.captures_ != nullptr;
}

void redirect_lookups(const std::vector<at::Tensor>& outputs, Sequence since,
                      const std::function<at::Tensor(const Node*)>& sink_for) {
  NodeSet seen;
  std::vector<Node*> pending;
  const auto visit = [&](Node* node) {
    if (node == nullptr || node->sequence_nr() < since || node->sequence_nr() == kUnordered) return;
    if (seen.insert(node).second) pending.push_back(node);
  };
  for (const at::Tensor& output : outputs) {
    if (output.defined()) visit(output.grad_fn().get());
  }
  while (!pending.empty()) {
    Node* node = pending.back();
    pending.pop_back();
    for (const autograd::Edge& edge : node->next_edges()) visit(edge.function.get());

    if (node->num_outputs() != 1) continue;
    autograd::Edge& edge = node->next_edges().front();
    if (!edge.function || edge.function->sequence_nr() != kUnordered || !is_lookup(*node)) continue;
    const at::Tensor sink = sink_for(edge.function.get());
    if (!sink.defined()) continue;
    edge = autograd::impl::gradient_edge(sink);
    node->add_pre_hook(std::make_unique<Hook>([dtype = sink.scalar_type()](autograd::variable_list& gradients) {
      if (gradients.front().defined()) gradients.front() = gradients.front().to(dtype);
    }));
  }
}

at::Tensor make_unbacked(at::IntArrayRef shape, at::IntArrayRef strides, at::TensorOptions options) {
  at::Tensor unbacked = at::detail::make_tensor<UnbackedTensor>(at::empty({0}, options));
  if (strides.empty()) {
    unbacked.unsafeGetTensorImpl()->set_sizes_contiguous(shape);
  } else {
    unbacked.unsafeGetTensorImpl()->set_sizes_and_strides(shape, strides);
  }
  return unbacked;
}

at::Tensor counting_data_writes(const at::Tensor& tensor) {
  at::Tensor alias = at::detail::make_tensor<UnbackedTensor>(tensor);
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  return alias;
}

std::int64_t count_writes(const at::Tensor& tensor) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  return typeid(impl) == typeid(UnbackedTensor) ? static_cast<const UnbackedTensor&>(impl).writes()
                                                : Version(tensor).now();
}

bool is_exported(const at::Tensor& tensor) { return !tensor.storage().resizable(); }

void attach_memory(const at::Tensor& unbacked, const at::Tensor& memory) {
  c10::StorageImpl& storage = *unbacked.storage().unsafeGetStorageImpl();
  throws_on_access(storage) = false;
  // The storage itself is held, not the tensor, whose owner could point it elsewhere.
  storage.set_data_ptr(
      at::DataPtr(memory.data_ptr(), new c10::Storage(memory.storage()), let_go_of_storage, memory.device()));
  storage.set_nbytes(memory.nbytes());
}

at::Tensor alias_of_attached_memory(const at::Tensor& tensor) {
  if (!tensor.has_storage()) return {};
  const at::DataPtr& data = tensor.storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
  const auto* const memory = data.cast_context<c10::Storage>(let_go_of_storage);
  if (memory == nullptr) return {};
  const std::ptrdiff_t start = static_cast<const char*>(data.get()) - static_cast<const char*>(memory->data());
  return at::empty({0}, tensor.options())
      .set_(*memory, start / tensor.element_size() + tensor.storage_offset(), tensor.sizes(), tensor.strides());
}

void detach_memory(const at::Tensor& unbacked, bool keeps_size, const std::string& error_message) {
  c10::StorageImpl& storage = *unbacked.storage().unsafeGetStorageImpl();
  storage.set_data_ptr_noswap(at::DataPtr(nullptr, unbacked.device()));
  storage.set_nbytes(keeps_size ? unbacked.nbytes() : 0);
  storage.release_data_and_set_meta_custom_data_ptr_error_msg_(error_message);
}

struct QuietScope::Guards {
  c10::InferenceMode inference{false};
  at::NoGradGuard no_grad;
  c10::impl::TorchDispatchModeTLS modes = c10::impl::TorchDispatchModeTLS::get_state();
};

QuietScope::QuietScope() : guards_(std::make_unique<Guards>()) { c10::impl::TorchDispatchModeTLS::set_state({}); }
QuietScope::~QuietScope() { c10::impl::TorchDispatchModeTLS::set_state(std::move(guards_->modes)); }

}  // namespace isoshard::internals
