#include "transport/c10d_calls.h"

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "tensor/bytes.h"
#include "transport/transport.h"

namespace isoshard::c10d_calls {
namespace {

template <typename Options>
Options options_with(const Settings& settings) {
  Options options;
  if (settings.timeout) options.timeout = *settings.timeout;
  return options;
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
    throw TransportFailure(std::string("the process group failed: ") + error.what_without_backtrace());
  } catch (const std::exception& error) {
    throw TransportFailure(std::string("the process group failed: ") + error.what());
  }
}

Completion completion_of(c10::intrusive_ptr<c10d::Work> work, c10::Device device, const Settings& settings) {
  if (!device.is_cpu() || !settings.check_interrupt) {
    return [work = std::move(work)] { checked_wait([&] { return work->wait(); }); };
  }
  return [work = std::move(work), check_interrupt = settings.check_interrupt] {
    while (!checked_wait([&] { return ends_soon(*work); })) check_interrupt();
  };
}

}  // namespace

int rank(const c10d::ProcessGroup& group) { return group.getRank(); }
int ranks(const c10d::ProcessGroup& group) { return group.getSize(); }

Completion all_gather(c10d::ProcessGroup& group, at::Tensor output, at::Tensor input, const Settings& settings) {
  return completion_of(start_all_gather(group, output, input, options_with<c10d::AllgatherOptions>(settings)),
                       output.device(), settings);
}

Completion reduce_scatter(c10d::ProcessGroup& group, at::Tensor output, at::Tensor input, const Settings& settings) {
  return completion_of(start_reduce_scatter(group, output, input, options_with<c10d::ReduceScatterOptions>(settings)),
                       output.device(), settings);
}

Completion all_to_all(c10d::ProcessGroup& group, at::Tensor output, std::vector<std::int64_t> output_sizes,
                      at::Tensor input, std::vector<std::int64_t> input_sizes, const Settings& settings) {
  return completion_of(
      start_all_to_all(group, output, input, output_sizes, input_sizes, options_with<c10d::AllToAllOptions>(settings)),
      output.device(), settings);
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
