// Runs isoshard's own kernels, and enters on the timeline what they really read and write.
#include <algorithm>
#include <cstdlib>
#include <string_view>

#include "host_kernels.h"
#include "timeline.h"

namespace simulator {
namespace {

// The first and last byte that a launch touches in each block of memory.
class Footprint final : public host_kernels::Watcher {
 public:
  void note(const void* address, std::size_t bytes, bool writes) override {
    const auto* first = static_cast<const char*>(address);
    auto found = std::find_if(touched_.rbegin(), touched_.rend(), [&](const Touched& touched) {
      return touched.writes == writes && touched.block.first <= first && first + bytes <= touched.block.second;
    });
    if (found == touched_.rend()) {
      touched_.push_back({timeline().block_around(first, bytes), first, first, writes});
      found = touched_.rbegin();
    }
    found->first = std::min(found->first, first);
    found->end = std::max(found->end, first + bytes);
  }

  void enter(const std::string& kernel) const {
    for (const Touched& each : touched_)
      timeline().use(current_stream(), each.first, each.end - each.first, each.writes, kernel);
  }

 private:
  struct Touched {
    std::pair<const char*, const char*> block;
    const char* first;
    const char* end;
    bool writes;
  };
  std::vector<Touched> touched_;
};

}  // namespace
}  // namespace simulator

// The engine looks for this name. SIMULATOR_SKIPS names a kernel that is to do nothing, as a faulty one might.
extern "C" void isoshard_launch_on_private_device(const char* kernel, unsigned blocks, const void* table) {
  const char* const skipped = std::getenv("SIMULATOR_SKIPS");
  if (skipped != nullptr && std::string_view(kernel).find(skipped) != std::string_view::npos) return;
  simulator::Footprint footprint;
  host_kernels::launch(kernel, blocks, table, &footprint);
  footprint.enter(kernel);
}
