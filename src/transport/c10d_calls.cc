#include "transport/c10d_calls.h"

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "transport/transport.h"

namespace isoshard::c10d_calls {
namespace {

template <typename Options>
Options options_with(Timeout timeout) {
  Options options;
  if (timeout) options.timeout = *timeout;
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

Completion completion_of(c10::intrusive_ptr<c10d::Work> work) {
  return [work = std::move(work)] {
    try {
      work->wait();
    } catch (const c10::Error& error) {
      throw TransportFailure(std::string("the process group failed: ") + error.what_without_backtrace());
    } catch (const std::exception& error) {
      throw TransportFailure(std::string("the process group failed: ") + error.what());
    }
  };
}

}  // namespace

int rank(const c10d::ProcessGroup& group) { return group.getRank(); }
int ranks(const c10d::ProcessGroup& group) { return group.getSize(); }

Completion all_gather(c10d::ProcessGroup& group, at::Tensor output, at::Tensor input, Timeout timeout) {
  return completion_of(start_all_gather(group, output, input, options_with<c10d::AllgatherOptions>(timeout)));
}

Completion reduce_scatter(c10d::ProcessGroup& group, at::Tensor output, at::Tensor input, Timeout timeout) {
  return completion_of(start_reduce_scatter(group, output, input, options_with<c10d::ReduceScatterOptions>(timeout)));
}

Completion all_to_all(c10d::ProcessGroup& group, at::Tensor output, std::vector<std::int64_t> output_sizes,
                      at::Tensor input, std::vector<std::int64_t> input_sizes, Timeout timeout) {
  return completion_of(
      start_all_to_all(group, output, input, output_sizes, input_sizes, options_with<c10d::AllToAllOptions>(timeout)));
}

}  // namespace isoshard::c10d_calls
