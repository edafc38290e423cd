#include "isoshard/settings.h"

#include <cmath>
#include <cstdlib>
#include <string>

#include "isoshard/error.h"

namespace isoshard {
namespace {

std::string variable(const char* name, const char* fallback) {
  const char* value = std::getenv(name);
  return value == nullptr || *value == '\0' ? fallback : value;
}

TransportKind parse_transport(const std::string& text) {
  if (text == "auto") return TransportKind::Auto;
  if (text == "shm") return TransportKind::SharedMemory;
  if (text == "c10d") return TransportKind::ProcessGroup;
  throw Error("ISOSHARD_TRANSPORT is '", text, "'. Set it to auto, shm or c10d.");
}

std::chrono::milliseconds parse_timeout(const std::string& text) {
  constexpr double kYear = 365 * 24 * 3600;
  char* end = nullptr;
  const double seconds = std::strtod(text.c_str(), &end);
  if (*end != '\0' || std::isnan(seconds) || seconds <= 0 || seconds > kYear) {
    throw Error("ISOSHARD_TIMEOUT is '", text, "'. Set it to a positive number of seconds, up to a year.");
  }
  return std::chrono::ceil<std::chrono::milliseconds>(std::chrono::duration<double>(seconds));
}

std::int64_t parse_divisor(const std::string& text) {
  char* end = nullptr;
  const std::int64_t divisor = std::strtoll(text.c_str(), &end, 10);
  if (*end != '\0' || divisor < 1) throw Error("ISOSHARD_SHRINK is '", text, "'. Set it to a positive whole number.");
  return divisor;
}

}  // namespace

Settings Settings::from_environment() {
  const std::string reduction = variable("ISOSHARD_REDUCTION", "ordered");
  if (reduction != "ordered" && reduction != "native") {
    throw Error("ISOSHARD_REDUCTION is '", reduction, "'. Set it to ordered or native.");
  }
  Settings settings{.native_reduction = reduction == "native"};
  settings.transport = parse_transport(variable("ISOSHARD_TRANSPORT", "auto"));
  if (const std::string timeout = variable("ISOSHARD_TIMEOUT", ""); !timeout.empty()) {
    settings.timeout = parse_timeout(timeout);
  }
  settings.poison_released_memory = variable("ISOSHARD_POISON", "0") != "0";
  settings.threshold_divisor = parse_divisor(variable("ISOSHARD_SHRINK", "1"));
  settings.keep_device_buffers = variable("ISOSHARD_KEEP_BUFFERS", "0") != "0";
  settings.host = variable("ISOSHARD_HOST", "");
  return settings;
}

}  // namespace isoshard
