#include "comm/c10d/c10d_calls.h"

#include <ATen/ThreadLocalState.h>
#include <ATen/record_function.h>

#include <future>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "comm/communicator.h"
#include "device/bytes.h"

namespace isoshard::c10d_calls {
namespace {

template <typename Options>
Options options_with(const Settings& settings) {
  Options options;
  if (settings.timeout) options.timeout = *settings.timeout;
  return options;
}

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
bool ends_soon(c10d::Work& work) {
  try {
    work.wait(kInterruptInterval);
    return true;
  } catch (const c10::Error& error) {
    if (error.msg().find("Operation timed out!") == std::string::npos) throw;
    return false;
  }
}

template <typename Wait>
bool checked_wait(const Wait& wait) {
  try {
    return wait();
  } catch (const c10::Error& error) {
    throw CommunicationFailure(std::string("the process group failed: ") + error.what_without_backtrace());
  } catch (const std::exception& error) {
    throw CommunicationFailure(std::string("the process group failed: ") + error.what());
  }
}

class CpuWork {
 public:
  CpuWork(c10::intrusive_ptr<c10d::Work> work, std::function<void()> check_interrupt)
      : work_(std::move(work)), check_interrupt_(std::move(check_interrupt)) {}

  // Every rank has started it, so it ends soon unless one of them has stalled.
  ~CpuWork() {
    constexpr std::chrono::seconds kGrace{2};
    try {
      if (!was_awaited_) work_->wait(kGrace);
    } catch (const std::exception&) {
      return;  // The next round meets the same fault, and names it.
    }
  }

  void wait() {
    was_awaited_ = true;
    while (!checked_wait([&] { return check_interrupt_ ? ends_soon(*work_) : (work_->wait(), true); })) {
      check_interrupt_();
    }
  }

 private:
  c10::intrusive_ptr<c10d::Work> work_;
  std::function<void()> check_interrupt_;
  bool was_awaited_ = false;
};

template <typename Start>
Completion completion_of(const Start& start, c10::Device device, const Settings& settings) {
  c10::intrusive_ptr<c10d::Work> work = with_fresh_state(start);
  if (!device.is_cpu()) return [work = std::move(work)] { checked_wait([&] { return work->wait(); }); };
  return [work = std::make_shared<CpuWork>(std::move(work), settings.check_interrupt)] { work->wait(); };
}

}  // namespace

int rank(const c10d::ProcessGroup& group) { return group.getRank(); }
int ranks(const c10d::ProcessGroup& group) { return group.getSize(); }

Completion all_gather(c10d::ProcessGroup& group, at::Tensor output, at::Tensor input, const Settings& settings) {
  const auto options = options_with<c10d::AllgatherOptions>(settings);
  return completion_of([&] { return start_all_gather(group, output, input, options); }, output.device(), settings);
}

Completion reduce_scatter(c10d::ProcessGroup& group, at::Tensor output, at::Tensor input, const Settings& settings) {
  const auto options = options_with<c10d::ReduceScatterOptions>(settings);
  return completion_of([&] { return start_reduce_scatter(group, output, input, options); }, output.device(), settings);
}

Completion all_to_all(c10d::ProcessGroup& group, at::Tensor output, std::vector<std::int64_t> output_sizes,
                      at::Tensor input, std::vector<std::int64_t> input_sizes, const Settings& settings) {
  const auto options = options_with<c10d::AllToAllOptions>(settings);
  return completion_of([&] { return start_all_to_all(group, output, input, output_sizes, input_sizes, options); },
                       output.device(), settings);
}

AddToCounter counters_of(c10d::ProcessGroup& group) {
  return [weak = c10::weak_intrusive_ptr<c10d::Store>(group.getStore())](const std::string& key, std::int64_t amount) {
    const c10::intrusive_ptr<c10d::Store> store = weak.lock();
    if (!store) throw CommunicationFailure("the process group has no store");
    return store->add(key, amount);
  };
}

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

}  // namespace isoshard::c10d_calls
