#include "comm/network.h"

#include <c10/util/StringUtil.h>

#include <algorithm>

namespace isoshard {

const char* Network::transport() const {
  switch (parts_.medium) {
    case Medium::Solo: return "solo";
    case Medium::SharedMemory: return "shm";
    case Medium::Local: return "local";
    case Medium::ProcessGroup:
    case Medium::DryRun: break;
  }
  return "c10d";
}

std::int64_t Network::threshold(std::int64_t usual) const {
  return std::max(kAlignment, usual / parts_.settings.threshold_divisor);
}

Bundle Network::share(std::string message, Tally tally) {
  ++meter().traffic.rounds;
  Bundle bundle;
  timed_wait(meter(), "round", [&] { bundle = parts_.control->share(std::move(message), std::move(tally)); });
  return bundle;
}

Communicator& Network::strided(int count, int stride) {
  if (count == ranks()) return world();
  std::unique_ptr<Communicator>& subgroup = subgroups_[{count, stride}];
  if (subgroup) return *subgroup;
  Members members;
  const int first = rank() - rank() / stride % count * stride;
  for (int member = 0; member < count; ++member) members.push_back(first + member * stride);
  subgroup = count == 1 ? make_solo_communicator(parts_.meter) : world().split(members);
  return *subgroup;
}

Communicator& Network::host() {
  if (std::ssize(parts_.host) == ranks()) return world();
  std::unique_ptr<Communicator>& subgroup = subgroups_[{}];
  if (!subgroup) subgroup = world().split(parts_.host);
  return *subgroup;
}

Traffic Network::traffic() const {
  Traffic traffic = meter().traffic;
  traffic.peak_buffer_bytes = world().peak_buffer_bytes();
  traffic.control_messages = parts_.control->messages_sent();
  traffic.control_bytes = parts_.control->bytes_sent();
  return traffic;
}

std::string Network::place() const {
  return c10::str(meter().traffic.rounds, ".", meter().transfers_begun, ".", meter().traffic.transfers);
}

// The communicators go first, which frees the peers to answer on the control channel.
std::string Network::give_up(bool is_own_fault) noexcept {
  world().give_up();
  for (const auto& [key, subgroup] : subgroups_) {
    if (subgroup) subgroup->give_up();
  }
  return parts_.control->give_up(is_own_fault);
}

Network::Parts begin_network(Medium medium, Settings settings, c10::Device device) {
  Network::Parts parts{medium, std::move(settings), device, std::make_shared<Meter>()};
  parts.settings.check_interrupt = [users = parts.settings.check_interrupt, ours = parts.during_long_wait] {
    if (users) users();
    if (*ours) (*ours)();
  };
  return parts;
}

}  // namespace isoshard
