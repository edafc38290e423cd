#include "isoshard/launch.h"

#include <ATen/DeviceAccelerator.h>

#include <algorithm>
#include <cstdlib>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "isoshard/error.h"
#include "libtorch/launcher.h"

namespace isoshard {
namespace {

using Group = c10::intrusive_ptr<c10d::ProcessGroup>;
using Gloo = c10d::ProcessGroupGloo;

std::shared_ptr<c10d::ProcessGroup> shared(const Group& group) { return {std::make_shared<Group>(group), group.get()}; }

auto network_device(bool is_on_one_host) {
  if (const char* names = std::getenv("GLOO_SOCKET_IFNAME"); names != nullptr && *names != '\0') {
    return Gloo::createDeviceForInterface(std::string(names, std::strcspn(names, ",")));
  }
  return is_on_one_host ? Gloo::createDeviceForHostname("127.0.0.1") : Gloo::createDefaultDevice();
}

Group make_gloo_group(const c10::intrusive_ptr<c10d::Store>& store, int rank, int ranks, bool is_on_one_host,
                      c10::Device device, const Settings& settings) {
  const auto options = Gloo::Options::create(settings.timeout.value_or(kDefaultTimeout));
  options->devices.push_back(network_device(is_on_one_host));
  Group group = c10::make_intrusive<c10d::ProcessGroup>(store, rank, ranks);
  const auto gloo = c10::make_intrusive<Gloo>(store, rank, ranks, options);
  group->setBackend(c10::kCPU, c10d::ProcessGroup::BackendType::GLOO, gloo);
  if (!device.is_cpu()) group->setBackend(device.type(), c10d::ProcessGroup::BackendType::GLOO, gloo);
  group->setDefaultBackend(c10d::ProcessGroup::BackendType::GLOO);
  return group;
}

// A process may start several jobs in turn, and each rank counts them alike.
c10::intrusive_ptr<c10d::Store> fresh_keys(const c10::intrusive_ptr<c10d::Store>& store, const std::string& prefix,
                                           int rank) {
  const std::int64_t number = store->add(prefix + "jobs/" + std::to_string(rank), 1);
  return c10::make_intrusive<c10d::PrefixStore>(prefix + std::to_string(number), store);
}

// A subgroup meets under keys of its own, so no other rank takes part.
ProcessGroups with_gloo_subgroups(const Group& group, bool is_on_one_host, c10::Device device,
                                  const Settings& settings) {
  const auto subgroup = [=](const std::vector<int>& ranks) {
    const auto rank = static_cast<int>(std::find(ranks.begin(), ranks.end(), group->getRank()) - ranks.begin());
    const auto store = fresh_keys(group->getStore(), "isoshard/" + c10::Join(",", ranks) + "/", rank);
    return shared(make_gloo_group(store, rank, static_cast<int>(ranks.size()), is_on_one_host, device, settings));
  };
  return {shared(group), shared(group), device, subgroup};
}

}  // namespace

c10::Device take_device() {
  const c10::DeviceIndex count = at::accelerator::deviceCount();
  if (count == 0) return c10::kCPU;
  const auto index = static_cast<c10::DeviceIndex>(launch_from_environment().value_or(Launch()).rank % count);
  at::accelerator::setDeviceIndex(index);
  return {at::accelerator::getAccelerator().value_or(c10::kCPU), index};
}

ProcessGroups groups_from_environment(const Settings& settings) { return groups_from_environment(c10::kCPU, settings); }

ProcessGroups groups_from_environment(c10::Device device, const Settings& settings) {
  const std::optional<Launch> launch = launch_from_environment();
  if (!launch) return {.device = device};
  try {
    const c10d::TCPStoreOptions options{.port = launch->port,
                                        .isServer = launch->rank == 0 && !launch->launcher_has_store,
                                        .waitWorkers = false,
                                        .timeout = settings.timeout.value_or(kDefaultTimeout),
                                        .multiTenant = true};
    const auto store = fresh_keys(c10::make_intrusive<c10d::TCPStore>(launch->address, options),
                                  "isoshard/" + launch->attempt + "/", launch->rank);
    const Group group = make_gloo_group(store, launch->rank, launch->ranks, launch->is_on_one_host, device, settings);
    return with_gloo_subgroups(group, launch->is_on_one_host, device, settings);
  } catch (const std::exception& error) {
    const std::string reason = error.what();
    throw Error("rank ", launch->rank, " of ", launch->ranks, " could not meet the others at ", launch->address, ":",
                launch->port, " (", reason.substr(0, reason.find('\n')),
                "). Check that all have started, and set MASTER_ADDR and a free MASTER_PORT.");
  }
}

ProcessGroups groups_from(const Group& group, c10::Device device, const Settings& /*settings*/) {
  if (!group) throw Error("the process group is null. To find the ranks from the environment, pass no group.");
  const std::vector<c10::Device> devices = group->getDeviceTypes();
  const bool carries_cpu = std::any_of(devices.begin(), devices.end(), std::mem_fn(&c10::Device::is_cpu));
  return {shared(group), carries_cpu ? shared(group) : nullptr, device};
}

}  // namespace isoshard
