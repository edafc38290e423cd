// Makes a Gloo group behave as NCCL's does: a collective runs on the group's own stream, after the work that is queued
// on the caller's, and `wait()` only makes the current stream wait. Without `async_op` it runs on the caller's stream,
// and there is no `Work`. The bytes really travel, over Gloo.
#include <torch/library.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "timeline.h"

namespace simulator {
namespace {

class QueuedWork final : public c10d::Work {
 public:
  QueuedWork(c10::StreamId stream, std::vector<at::Tensor> tensors)
      : stream_(stream), end_(timeline().record(stream)), tensors_(std::move(tensors)) {}
  QueuedWork(const QueuedWork&) = delete;
  QueuedWork& operator=(const QueuedWork&) = delete;

  // NCCL's watchdog holds the inputs of a collective that nobody waits for. From torch 2.16 it does not hold the
  // outputs.
  ~QueuedWork() override {
    for (const at::Tensor& tensor : tensors_) timeline().lend(tensor.const_data_ptr(), stream_);
  }

  bool wait(std::chrono::milliseconds timeout) override {
    timeline().wait(current_stream(), end_);
    if (timeout != kNoTimeout) timeline().wait_on_host(end_);
    tensors_.clear();
    return true;
  }

 private:
  c10::StreamId stream_;
  Clock end_;
  std::vector<at::Tensor> tensors_;
};

c10::IValue map_tensors(const c10::IValue& value, const std::function<at::Tensor(const at::Tensor&)>& change) {
  if (value.isTensor()) return change(value.toTensor());
  if (!value.isList()) return value;
  c10::impl::GenericList list = value.toList().copy();
  for (std::size_t index = 0; index < list.size(); ++index) list.set(index, map_tensors(list.get(index), change));
  return list;
}

// A group that takes CPU tensors over the same connections.
c10::intrusive_ptr<c10d::ProcessGroup> cpu_twin_of(c10d::ProcessGroup& group) {
  auto twin = c10::make_intrusive<c10d::ProcessGroup>(group.getRank(), group.getSize());
  twin->setBackend(c10::kCPU, c10d::ProcessGroup::BackendType::GLOO, group.getBackend(kType));
  return twin;
}

void run_collective(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  static std::map<const void*, c10::StreamId> streams;
  const c10::FunctionSchema& schema = op.schema();
  const auto arguments = stack->end() - std::ssize(schema.arguments());
  c10::IValue& group = arguments[schema.argumentIndexWithName("process_group").value_or(0)];
  const auto asynchronous = schema.argumentIndexWithName("async_op");
  const bool is_queued = !asynchronous || arguments[*asynchronous].toBool();
  c10::StreamId& own_stream = streams[group.toCustomClass<c10d::ProcessGroup>().get()];
  if (own_stream == 0) own_stream = timeline().make_stream();
  const c10::StreamId stream = is_queued ? own_stream : current_stream();
  timeline().wait(stream, timeline().record(current_stream()));

  std::vector<at::Tensor> originals;
  std::vector<at::Tensor> inputs;
  std::vector<at::Tensor> outputs;
  std::vector<at::Tensor> aliases;
  for (std::ptrdiff_t index = 0; index < std::ssize(schema.arguments()); ++index) {
    const bool writes = !schema.arguments()[index].name().starts_with("input");
    arguments[index] = map_tensors(arguments[index], [&](const at::Tensor& tensor) {
      TORCH_CHECK(!tensor.is_cpu() && tensor.is_non_overlapping_and_dense(), "NCCL takes dense device tensors");
      (writes ? outputs : inputs).push_back(tensor);
      return aliases.emplace_back(on_host(originals.emplace_back(tensor)));
    });
  }
  group = cpu_twin_of(*group.toCustomClass<c10d::ProcessGroup>());
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);

  for (auto result = stack->end() - std::ssize(schema.returns()); result != stack->end(); ++result) {
    if (result->isCustomClass()) {
      result->toCustomClass<c10d::Work>()->wait();
      // Only now, since a collective that the back end refuses touches nothing.
      for (const at::Tensor& input : inputs) timeline().use(stream, input, /*writes=*/false, schema.name());
      for (const at::Tensor& output : outputs) timeline().use(stream, output, /*writes=*/true, schema.name());
      c10::intrusive_ptr<c10d::Work> work;
      if (is_queued) work = c10::make_intrusive<QueuedWork>(stream, inputs);
      *result = work;
    }
    *result = map_tensors(*result, [&](const at::Tensor& alias) {
      const auto is_it = [&](const at::Tensor& other) { return other.is_same(alias); };
      return originals.at(std::find_if(aliases.begin(), aliases.end(), is_it) - aliases.begin());
    });
  }
}

TORCH_LIBRARY_IMPL(c10d, PrivateUse1, library) {
  for (const c10::OperatorName& op : c10::Dispatcher::singleton().getAllOpNames()) {
    if (!op.name.starts_with("c10d::")) continue;
    const auto handle = c10::Dispatcher::singleton().findSchema(op);
    if (!handle || !handle->schema().argumentIndexWithName("process_group")) continue;
    library.impl(c10::toString(op).c_str(), torch::CppFunction::makeFromBoxedFunction<run_collective>());
  }
}

}  // namespace
}  // namespace simulator
