#include "isoshard/launch.h"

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

Group make_gloo_group(const c10::intrusive_ptr<c10d::Store>& store, const Launch& launch, const Settings& settings) {
  // A process may start several jobs in turn, and each rank counts them alike.
  const std::string prefix = "isoshard/" + launch.attempt + "/";
  const std::int64_t number = store->add(prefix + "jobs/" + std::to_string(launch.rank), 1);
  const auto own = c10::make_intrusive<c10d::PrefixStore>(prefix + std::to_string(number), store);
  const auto options = Gloo::Options::create(settings.timeout.value_or(kDefaultTimeout));
  options->devices.push_back(network_device(launch.is_on_one_host));
  Group group = c10::make_intrusive<c10d::ProcessGroup>(own, launch.rank, launch.ranks);
  group->setBackend(c10::kCPU, c10d::ProcessGroup::BackendType::GLOO,
                    c10::make_intrusive<Gloo>(own, launch.rank, launch.ranks, options));
  group->setDefaultBackend(c10d::ProcessGroup::BackendType::GLOO);
  return group;
}

}  // namespace

ProcessGroups groups_from_environment(const Settings& settings) {
  const std::optional<Launch> launch = launch_from_environment();
  if (!launch) return {};
  try {
    const c10d::TCPStoreOptions options{.port = launch->port,
                                        .isServer = launch->rank == 0 && !launch->launcher_has_store,
                                        .waitWorkers = false,
                                        .timeout = settings.timeout.value_or(kDefaultTimeout),
                                        .multiTenant = true};
    const auto group =
        make_gloo_group(c10::make_intrusive<c10d::TCPStore>(launch->address, options), *launch, settings);
    return {shared(group), shared(group)};
  } catch (const std::exception& error) {
    const std::string reason = error.what();
    throw Error("rank ", launch->rank, " of ", launch->ranks, " could not meet the others at ", launch->address, ":",
                launch->port, " (", reason.substr(0, reason.find('\n')),
                "). Check that all have started, and set MASTER_ADDR and a free MASTER_PORT.");
  }
}

ProcessGroups groups_from(const Group& group, c10::Device device, const Settings& settings) {
  if (!group) throw Error("the process group is null. To find the ranks from the environment, pass no group.");
  const std::vector<c10::Device> devices = group->getDeviceTypes();
  if (std::any_of(devices.begin(), devices.end(), std::mem_fn(&c10::Device::is_cpu))) {
    return {shared(group), shared(group), device};
  }
  if (!group->getStore()) throw Error("the process group has no store. Construct it with one, or give it Gloo too.");
  const Launch launch{.rank = group->getRank(), .ranks = group->getSize()};
  return {shared(group), shared(make_gloo_group(group->getStore(), launch, settings)), device};
}

}  // namespace isoshard
