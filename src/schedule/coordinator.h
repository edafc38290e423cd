// Holds the rounds (see request.h), numbers the units, and turns disagreements and faults into errors.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "comm/connect.h"
#include "comm/metered_communicator.h"
#include "schedule/request.h"

namespace isoshard {

class Coordinator {
 public:
  explicit Coordinator(Connection connection)
      : transport_(std::make_unique<MeteredCommunicator>(std::move(connection.transport))),
        roll_call_(std::move(connection.roll_call)),
        gather_stream_(transport_->works_in_background()),
        exchange_stream_(transport_->works_in_background()) {}

  Communicator& transport() const { return *transport_; }
  Transfer start_all_gather(ParameterGroup& unit) { return unit.start_all_gather(*transport_, gather_stream_); }
  SideStream& exchange_stream() { return exchange_stream_; }
  Traffic traffic() const { return transport_->traffic(); }

  // This rank has used a prefetched unit with no round of its own. The next round checks that all ranks did.
  void note_use(GroupId id) { used_since_round_.push_back(id); }
  void forget_uses() { used_since_round_.clear(); }

  // As `ParameterGroup::store_writes`. The next round checks that all ranks wrote the same.
  void store_writes(ParameterGroup& unit, bool ends_forward = false);

  // Returns every rank's request. Throws on all ranks if the requests cannot be served together.
  std::vector<Request> meet(Request request);

  // Runs the transfers that a round decided on. If that throws, and not at the same place on every rank, this rank is
  // out of step for good, and says so.
  void carry_out(const Request& request, const std::function<void()>& transfers);

  // Runs work that waits for transfers and starts none. Only a lost peer can put this rank out of step.
  void wait_for(const Request& request, const std::function<void()>& work);

  // Holds a round that throws on all ranks if their descriptions differ.
  void agree_on(const Description& description, Request request);

  // Checks that all ranks have these units, and numbers them.
  void enrol(const std::vector<GroupRef>& units);

  // For when ranks gave different signatures for a unit. All of them call it, and all throw.
  [[noreturn]] void explain_mismatch(const ParameterGroup& unit, const Request& request);

  // Throws if this rank has dropped the unit.
  GroupRef unit(GroupId id) const;
  std::vector<GroupRef> units() const;

 private:
  void guard(const Request& request, const std::function<void()>& work, const std::function<bool()>& is_in_step);
  std::vector<std::string> share(const Request& request, const std::string& message);
  void require_same_writes(const std::vector<Request>& requests) const;
  void compare(const Description& description, const Request& request);

  Request step_of(const Request& request, std::size_t index) const;

  std::unique_ptr<MeteredCommunicator> transport_;
  RollCall roll_call_;
  SideStream gather_stream_;
  SideStream exchange_stream_;
  std::vector<GroupId> used_since_round_;
  std::vector<GatherRequest> written_since_round_;
  std::map<GroupId, std::weak_ptr<ParameterGroup>> units_;
  GroupId next_id_ = 0;
  std::string failure_;
};

std::vector<std::string> messages_of(const std::vector<Request>& requests);

bool all_need_the_same(const std::vector<Request>& requests);

// The units that every rank wants prefetched.
std::vector<GroupId> agreed_prefetch(const std::vector<Request>& requests);

}  // namespace isoshard
