#include "comm/c10d/process_group.h"

#include <ATen/ThreadLocalState.h>
#include <ATen/record_function.h>
#include <c10/core/Event.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/StringUtil.h>

#include <algorithm>
#include <cstdlib>
#include <future>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "device/bytes.h"
#include "device/side_stream.h"

namespace isoshard::c10d_calls {
namespace {

// Gloo keeps a copy of its caller's thread-local state with each collective, and its own thread may be the last to let
// go of that. A Python object in it, such as a backward's context, then needs the GIL. If the interpreter is ending,
// asking for the GIL aborts the process. So collectives start with no state but the profiler's.
template <typename Start>
c10::intrusive_ptr<c10d::Work> with_fresh_state(const Start& start) {
  static const auto* const fresh = std::async(std::launch::async, [] { return new at::ThreadLocalState(); }).get();
  // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): the guard replaces the original.
  const at::RecordFunctionTLS callbacks = at::get_record_function_tls_();
  const auto profiler = c10::ThreadLocalDebugInfo::current();
  const at::ThreadLocalStateGuard guard(*fresh);
  const c10::DebugInfoGuard profiled(profiler);
  at::set_record_function_tls_(callbacks);
  return start();
}

template <typename Group, typename... Arguments>
auto start_all_gather(Group& group, Arguments&&... arguments) {
  if constexpr (requires { group.all_gather_single(arguments...); }) {
    return group.all_gather_single(arguments...);
  } else {
    return group._allgather_base(arguments...);
  }
}

template <typename Group, typename... Arguments>
auto start_all_to_all(Group& group, Arguments&&... arguments) {
  if constexpr (requires { group.all_to_all_single(arguments...); }) {
    return group.all_to_all_single(arguments...);
  } else {
    return group.alltoall_base(arguments...);
  }
}

template <typename Group, typename... Arguments>
auto start_reduce_scatter(Group& group, Arguments&&... arguments) {
  if constexpr (requires { group.reduce_scatter_single(arguments...); }) {
    return group.reduce_scatter_single(arguments...);
  } else {
    return group._reduce_scatter_base(arguments...);
  }
}

// How soon a waiting rank notices Ctrl-C.
constexpr std::chrono::milliseconds kInterruptInterval{100};

// A wait for a collective on the CPU can give up without harm to the collective. It says so only by throwing.
bool ends_soon(c10d::Work& work, bool can_pause) {
  try {
    can_pause ? work.wait(kInterruptInterval) : work.wait();
    return true;
  } catch (const std::exception& error) {
    const auto* from_torch = dynamic_cast<const c10::Error*>(&error);
    if (can_pause && from_torch != nullptr && from_torch->msg().find("Operation timed out!") != std::string::npos)
      return false;
    throw CommunicationFailure(kGroupFailed + cause_of(error));
  }
}

// Closes a Gloo group's connections, which ends every wait on them, here and on the other ranks. Returns the ranks
// whose connections were closed already. It does nothing to another back end.
//
// Gloo has no call for this. It refuses a receive on a closed connection, and closes them all when one times out.
std::vector<int> hang_up(c10d::ProcessGroup& group) noexcept {
  constexpr int kUnusedTag = 0x15054a2d;
  std::vector<int> closed;
  try {
    const auto backend = group.getBackend(c10::kCPU);
    if (backend->getBackendName() != "gloo") return {};
    std::vector<at::Tensor> buffer{allocate_bytes(1, c10::kCPU)};
    std::vector<c10::intrusive_ptr<c10d::Work>> receives;
    for (int peer = 0; peer < group.getSize(); ++peer) {
      try {
        if (peer != group.getRank()) receives.push_back(backend->recv(buffer, peer, kUnusedTag));
      } catch (const std::exception&) {
        closed.push_back(peer);
      }
    }
    for (const auto& receive : receives) {
      try {
        receive->wait(std::chrono::milliseconds(1));
      } catch (const std::exception&) {
        continue;  // That peer may have hung up first, which leaves the rest open.
      }
    }
  } catch (const std::exception&) {
    return {};
  }
  return closed;
}

// A collective that the back end has queued on the current stream, for which it gives no `Work` of its own.
class WorkOnStream final : public c10d::Work {
 public:
  explicit WorkOnStream(c10::Device device) : device_(device), end_(device.type()) {
    end_.record(current_stream(device));
  }

  bool isCompleted() override { return end_.query(); }
  bool wait(std::chrono::milliseconds /*timeout*/) override {
    end_.block(current_stream(device_));
    return true;
  }

 private:
  c10::Device device_;
  c10::Event end_;
};

// A collective and its tensors, which must outlive it.
class Running {
 public:
  Running(std::shared_ptr<c10d::ProcessGroup> group, c10::intrusive_ptr<c10d::Work> work, at::Tensor output,
          at::Tensor input, std::function<void()> check_interrupt)
      : group_(std::move(group)),
        work_(std::move(work)),
        output_(std::move(output)),
        input_(std::move(input)),
        check_interrupt_(std::move(check_interrupt)) {}
  Running(const Running&) = delete;
  Running& operator=(const Running&) = delete;

  // On an accelerator, whatever reuses the memory then comes after it. Gloo holds CPU tensors itself, and gets a moment
  // so that nothing is left running as the process exits. Every rank has started it, so it ends unless one has stalled.
  ~Running() {
    constexpr std::chrono::seconds kGrace{2};
    try {
      if (!was_awaited_) output_.is_cpu() ? work_->wait(kGrace) : work_->wait();
    } catch (const std::exception&) {
      return;  // The next round meets the same fault, and names it.
    }
  }

  bool is_complete() const { return work_->isCompleted(); }

  Arrival wait() {
    was_awaited_ = true;
    while (!ends_soon(*work_, /*can_pause=*/output_.is_cpu() && check_interrupt_)) {
      // The others may never start this collective, and Gloo's destructor would wait for it.
      auto hanging_up = c10::make_scope_exit([&] { hang_up(*group_); });
      check_interrupt_();
      hanging_up.release();
    }
    return {output_};
  }

 private:
  std::shared_ptr<c10d::ProcessGroup> group_;
  c10::intrusive_ptr<c10d::Work> work_;
  at::Tensor output_;
  at::Tensor input_;
  std::function<void()> check_interrupt_;
  bool was_awaited_ = false;
};

class GroupCollectives final : public Collectives {
 public:
  GroupCollectives(ProcessGroups groups, Settings settings)
      : groups_(std::move(groups)), group_(*groups_.data), settings_(std::move(settings)), is_fake_(is_fake(group_)) {}

  Work all_gather(const at::Tensor& output, const at::Tensor& input) override {
    return start<c10d::AllgatherOptions>(
        output, input, [&](auto& out, auto& in, auto& options) { return start_all_gather(group_, out, in, options); });
  }

  Work all_to_all(const at::Tensor& output, const at::Tensor& input, const SplitsRef& splits) override {
    std::vector<std::int64_t> received = splits->received;
    std::vector<std::int64_t> sent = splits->sent;
    return start<c10d::AllToAllOptions>(output, input, [&](auto& out, auto& in, auto& options) {
      return start_all_to_all(group_, out, in, received, sent, options);
    });
  }

  Work broadcast(const at::Tensor& buffer) override {
    if (is_fake_ && group_.getRank() > 0) buffer.zero_();
    std::vector<at::Tensor> tensors{buffer};
    return start<c10d::BroadcastOptions>(
        buffer, buffer, [&](auto& /*out*/, auto& /*in*/, auto& options) { return group_.broadcast(tensors, options); });
  }

  // A plain sum: no back end is asked to scale.
  Work reduce_scatter(const at::Tensor& output, const at::Tensor& input) override {
    return start<c10d::ReduceScatterOptions>(output, input, [&](auto& out, auto& in, auto& options) {
      return start_reduce_scatter(group_, out, in, options);
    });
  }

  Work all_reduce(const at::Tensor& values, Reduction reduction) override {
    std::vector<at::Tensor> tensors{values};
    return start<c10d::AllreduceOptions>(values, values, [&](auto& /*out*/, auto& /*in*/, auto& options) {
      options.reduceOp = reduction == Reduction::Sum ? c10d::ReduceOp::SUM : c10d::ReduceOp::MAX;
      return group_.allreduce(tensors, options);
    });
  }

  std::shared_ptr<Collectives> subgroup(const Members& members) override {
    std::shared_ptr<c10d::ProcessGroup> group = groups_.subgroup ? groups_.subgroup(members) : nullptr;
    return group ? std::make_shared<GroupCollectives>(ProcessGroups{std::move(group)}, settings_) : nullptr;
  }

  bool is_dry_run() const override { return is_fake_; }
  void give_up() noexcept override { hang_up(group_); }

 private:
  template <typename Options, typename Start>
  Work start(at::Tensor output, at::Tensor input, const Start& call) const {
    Options options;
    if (settings_.timeout) options.timeout = *settings_.timeout;
    // NCCL's own stream has normal priority, so its kernels would wait behind the computing's. Ours do not.
    options.asyncOp = output.is_cpu();
    c10::intrusive_ptr<c10d::Work> work = with_fresh_state([&] { return call(output, input, options); });
    if (!work) work = c10::make_intrusive<WorkOnStream>(output.device());
    const auto running =
        std::make_shared<Running>(groups_.data, std::move(work), output, input, settings_.check_interrupt);
    // It leaves whatever bytes were there, and those could be NaN.
    if (is_fake_ && !output.is_alias_of(input)) output.zero_();
    return {[running] { return running->is_complete(); }, [running] { return running->wait(); }};
  }

  ProcessGroups groups_;
  c10d::ProcessGroup& group_;
  Settings settings_;
  bool is_fake_;
};

// Fills a record until it arrives. No record ends in this byte.
constexpr std::uint8_t kNotArrived = 0xff;

// A timeout closes every connection. The records then show whose did not arrive.
std::string missing_ranks(c10d::ProcessGroup& group, const at::Tensor& records) {
  std::vector<int> missing = hang_up(group);
  const auto is_everyone = [&] { return ranks(group) > 2 && std::ssize(missing) == ranks(group) - 1; };
  if (is_everyone() && records.is_cpu()) {
    const std::int64_t size = records.numel() / ranks(group);
    std::erase_if(missing, [&](int peer) {
      return records.const_data_ptr<std::uint8_t>()[size * (peer + 1) - 1] != kNotArrived;
    });
  }
  if (missing.empty() || is_everyone()) return {};
  return c10::str(missing.size() == 1 ? "rank " : "ranks ", c10::Join(", ", missing), " did not answer, and ");
}

}  // namespace

int rank(const c10d::ProcessGroup& group) { return group.getRank(); }
int ranks(const c10d::ProcessGroup& group) { return group.getSize(); }

bool is_fake(c10d::ProcessGroup& group) {
  const std::vector<c10::Device> devices = group.getDeviceTypes();
  return !devices.empty() && group.getBackend(devices.front().type())->getBackendName() == "fake";
}

bool is_plain_gloo(c10d::ProcessGroup& group) {
  return typeid(group) == typeid(c10d::ProcessGroup) &&
         std::ranges::count(group.getDeviceTypes(), c10::kCPU, &c10::Device::type) > 0 &&
         group.getBackend(c10::kCPU)->getBackendName() == "gloo" && std::getenv("GLOO_DEVICE_TRANSPORT") == nullptr;
}

std::shared_ptr<Collectives> collectives_of(const ProcessGroups& groups, const Settings& settings) {
  return std::make_shared<GroupCollectives>(groups, settings);
}

std::string gather_records(const ProcessGroups& groups, const Settings& settings, const std::string& record) {
  const std::shared_ptr<c10d::ProcessGroup> group = groups.control ? groups.control : groups.data;
  const c10::Device device = groups.control ? c10::kCPU : groups.device;
  GroupCollectives collectives({group}, settings);
  const at::Tensor own = allocate_bytes(std::ssize(record), c10::kCPU);
  record.copy(static_cast<char*>(own.mutable_data_ptr()), record.size());
  at::Tensor all = allocate_bytes(own.numel() * ranks(*group), device).fill_(kNotArrived);
  const std::vector<std::int64_t> sizes(ranks(*group), own.numel());
  try {
    // All-to-all takes one hop where Gloo's ring takes one for each rank, and shows who is missing.
    Work work = device.is_cpu()
                    ? collectives.all_to_all(all, own.repeat(ranks(*group)), std::make_shared<Splits>(sizes, sizes))
                    : collectives.all_gather(all, own.to(device));
    all = work.wait().bytes.cpu();
  } catch (const CommunicationFailure& failure) {
    throw CommunicationFailure(missing_ranks(*group, all) + failure.what());
  }
  return {static_cast<const char*>(all.const_data_ptr()), all.nbytes()};
}

AddToCounter counters_of(c10d::ProcessGroup& group) {
  if (!group.getStore()) return {};
  return [weak = c10::weak_intrusive_ptr<c10d::Store>(group.getStore())](const std::string& key, std::int64_t amount) {
    const c10::intrusive_ptr<c10d::Store> store = weak.lock();
    if (!store) throw CommunicationFailure("the process group was destroyed");
    return store->add(key, amount);
  };
}

}  // namespace isoshard::c10d_calls
