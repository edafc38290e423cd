#include "libtorch/launcher.h"

#include <array>
#include <charconv>
#include <cstdlib>

#include "isoshard/error.h"

namespace isoshard {
namespace {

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

std::string text_of(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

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

}  // namespace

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

}  // namespace isoshard
