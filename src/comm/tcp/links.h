// Control messages over a rank's own sockets.
//
// A rank that cannot go on sends its peers an alarm, which they pass on. A peer that closes its socket without one has
// died, and a peer that does not return one has stalled. So the alarm can carry the name of the rank that is to blame.
#pragma once

#include <map>
#include <memory>

#include "comm/butterfly.h"
#include "comm/descriptor.h"
#include "isoshard/settings.h"

namespace isoshard::tcp {

std::unique_ptr<Links> make_links(int rank, std::map<int, Descriptor> sockets, const Settings& settings);

}  // namespace isoshard::tcp
