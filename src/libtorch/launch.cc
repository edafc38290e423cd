#include "isoshard/launch.h"

#include <ATen/DeviceAccelerator.h>
#include <c10/util/env.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "isoshard/attempt.h"
#include "isoshard/error.h"

namespace isoshard {
namespace {

// What torchrun, mpirun or srun tells a process about its job.
struct Launch {
  int rank = 0;
  int ranks = 1;
  bool is_on_one_host = false;
  std::string address;  // Of rank 0.
  std::uint16_t port = 0;
  bool launcher_has_store = false;
};

struct LauncherVariables {
  const char* ranks;
  const char* rank;
  const char* local_ranks;
};

// The innermost first: torchrun and mpirun may themselves run under srun.
constexpr std::array kLaunchers{
    LauncherVariables{"WORLD_SIZE", "RANK", "LOCAL_WORLD_SIZE"},
    LauncherVariables{"OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"},
    LauncherVariables{"PMI_SIZE", "PMI_RANK", "MPI_LOCALNRANKS"},
    LauncherVariables{"SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_STEP_TASKS_PER_NODE"},
};

std::string text_of(const char* name) { return c10::utils::get_env(name).value_or(""); }

int number_in(const char* name, int least, int most) {
  const std::string text = text_of(name);
  int value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size() || value < least || value > most) {
    throw Error("", name, " is '", text, "'. Set it to a number from ", least, " to ", most, ".");
  }
  return value;
}

// Of a list such as "gpu[07-09,12]-ib,login".
std::string first_host_in(const std::string& list) {
  std::string host;
  for (std::size_t at = 0; at < list.size() && list[at] != ','; ++at) {
    if (list[at] != '[') {
      host += list[at];
      continue;
    }
    host += list.substr(at + 1, list.find_first_of("-,]", at) - at - 1);
    at = std::min(list.find(']', at), list.size());
  }
  return host;
}

// What the launcher tells every rank alike about the job as a whole.
struct JobVariables {
  std::array<const char*, 2> identity;
  const char* hosts;
};

// Open MPI starts its daemons with srun, but none on mpirun's own host. So under sbatch only the other hosts are in a
// Slurm step, and the step's list of hosts lacks the first.
JobVariables job_variables() {
  if (text_of("OMPI_COMM_WORLD_SIZE").empty()) return {{"SLURM_JOB_ID", "SLURM_STEP_ID"}, "SLURM_STEP_NODELIST"};
  return {{"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"}, "SLURM_JOB_NODELIST"};
}

// Two jobs on one host must not meet at one port. These lie below those that the kernel hands out.
std::uint16_t port_for(const JobVariables& job) {
  std::uint32_t hash = 0;
  for (const char* name : job.identity) {
    for (const char symbol : text_of(name) + '/') hash = hash * 31 + static_cast<unsigned char>(symbol);
  }
  return static_cast<std::uint16_t>(20000 + hash % 10000);
}

// Unset for a process that runs alone.
std::optional<Launch> launch_from_environment() {
  for (const LauncherVariables& launcher : kLaunchers) {
    if (text_of(launcher.ranks).empty()) continue;
    Launch launch{.ranks = number_in(launcher.ranks, 1, 1 << 24)};
    if (launch.ranks == 1) return {};
    launch.rank = number_in(launcher.rank, 0, launch.ranks - 1);
    launch.is_on_one_host = text_of(launcher.local_ranks) == text_of(launcher.ranks);
    const JobVariables job = job_variables();
    launch.address = text_of("MASTER_ADDR");
    if (launch.address.empty()) {
      launch.address = launch.is_on_one_host ? "127.0.0.1" : first_host_in(text_of(job.hosts));
    }
    if (launch.address.empty()) {
      throw Error("", launcher.ranks, " is ", launch.ranks, ", but rank 0's address is unknown. Set MASTER_ADDR.");
    }
    launch.port = text_of("MASTER_PORT").empty() ? port_for(job) : number_in("MASTER_PORT", 1, 65535);
    launch.launcher_has_store = text_of("TORCHELASTIC_USE_AGENT_STORE") == "True";
    return launch;
  }
  return {};
}

using Group = c10::intrusive_ptr<c10d::ProcessGroup>;
using Gloo = c10d::ProcessGroupGloo;

std::shared_ptr<c10d::ProcessGroup> shared(const Group& group) { return {std::make_shared<Group>(group), group.get()}; }

auto network_device(bool is_on_one_host) {
  if (const std::string names = text_of("GLOO_SOCKET_IFNAME"); !names.empty()) {
    return Gloo::createDeviceForInterface(names.substr(0, names.find(',')));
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

// Ranks may make the same subgroup several times, and each counts them alike.
c10::intrusive_ptr<c10d::Store> fresh_keys(const c10::intrusive_ptr<c10d::Store>& store, const std::string& prefix,
                                           int rank) {
  const std::int64_t number = store->add(prefix + "jobs/" + std::to_string(rank), 1);
  return c10::make_intrusive<c10d::PrefixStore>(prefix + std::to_string(number), store);
}

// A subgroup meets under keys of its own, so no other rank takes part.
ProcessGroups with_gloo_subgroups(const Group& group, bool is_on_one_host, c10::Device device,
                                  const Settings& settings) {
  const auto subgroup = [=](const std::vector<int>& ranks) {
    const auto rank = static_cast<int>(std::ranges::find(ranks, group->getRank()) - ranks.begin());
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

ProcessGroups groups_from_environment(c10::Device device, const Settings& settings) {
  const std::optional<Launch> launch = launch_from_environment();
  if (!launch) return {.device = device};
  try {
    const c10d::TCPStoreOptions options{.port = launch->port,
                                        .isServer = launch->rank == 0 && !launch->launcher_has_store,
                                        .waitWorkers = false,
                                        .timeout = settings.timeout.value_or(kDefaultTimeout),
                                        .multiTenant = true};
    const auto lasting = c10::make_intrusive<c10d::TCPStore>(launch->address, options);
    const std::string attempt = name_of_this_attempt(*lasting, launch->rank, launch->ranks);
    const auto store = c10::make_intrusive<c10d::PrefixStore>(attempt, lasting);
    const Group group = make_gloo_group(store, launch->rank, launch->ranks, launch->is_on_one_host, device, settings);
    return with_gloo_subgroups(group, launch->is_on_one_host, device, settings);
  } catch (const std::exception& error) {
    const std::string reason = error.what();
    throw Error("rank ", launch->rank, " of ", launch->ranks, " could not meet the others at ", launch->address, ":",
                launch->port, " (", reason.substr(0, reason.find('\n')),
                "). Check that all have started, and set MASTER_ADDR and a free MASTER_PORT.");
  }
}

ProcessGroups groups_from(const Group& group, c10::Device device) {
  if (!group) throw Error("the process group is null. To find the ranks from the environment, pass no group.");
  const std::vector<c10::Device> devices = group->getDeviceTypes();
  const bool carries_cpu = std::ranges::any_of(devices, std::mem_fn(&c10::Device::is_cpu));
  return {shared(group), carries_cpu ? shared(group) : nullptr, device};
}

}  // namespace isoshard
