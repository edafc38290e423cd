// Puts an engine's traffic down to the unit that caused it.
#pragma once

#include "isoshard/traffic.h"
#include "isoshard/unit_options.h"

namespace isoshard {

// What is sent or waited for while it lives is added to one unit's figures. Charges must not nest.
class Charge {
 public:
  Charge(const Traffic& traffic, UnitStats& stats, double& seconds_waiting)
      : traffic_(traffic), before_(traffic), stats_(stats), seconds_waiting_(seconds_waiting) {}
  Charge(const Charge&) = delete;
  Charge& operator=(const Charge&) = delete;

  ~Charge() {
    stats_.gather_bytes += traffic_.gather_bytes - before_.gather_bytes;
    stats_.exchange_bytes += traffic_.exchange_bytes - before_.exchange_bytes;
    seconds_waiting_ += traffic_.seconds_waiting - before_.seconds_waiting;
  }

 private:
  const Traffic& traffic_;
  Traffic before_;
  UnitStats& stats_;
  double& seconds_waiting_;
};

}  // namespace isoshard
