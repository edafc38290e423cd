#include "comm/control.h"

#include <c10/util/Exception.h>

#include <algorithm>
#include <string_view>

#include "isoshard/error.h"

namespace isoshard {

void Tally::add(const Tally& other) {
  sums.resize(std::max(sums.size(), other.sums.size()));
  maxima.resize(std::max(maxima.size(), other.maxima.size()));
  for (std::size_t index = 0; index < other.sums.size(); ++index) sums[index] += other.sums[index];
  for (std::size_t index = 0; index < other.maxima.size(); ++index) {
    maxima[index] = std::max(maxima[index], other.maxima[index]);
  }
}

void Bundle::add(const Bundle& other) {
  for (const auto& run : other.messages.runs()) messages.add(run.first, run.end, run.value);
  tally.add(other.tally);
}

Bundle Control::share(std::string message, Tally tally) {
  Bundle own{.tally = std::move(tally)};
  own.messages.add(rank_, rank_ + 1, std::move(message));
  return combine(std::move(own));
}

void Control::count_sent(const std::string& message) {
  ++messages_sent_;
  bytes_sent_ += std::ssize(message);
}

std::string cause_of(const std::exception& error) {
  constexpr std::string_view kPrefix = "isoshard: ";
  const auto* from_torch = dynamic_cast<const c10::Error*>(&error);
  const std::string cause = from_torch != nullptr ? from_torch->what_without_backtrace() : error.what();
  return cause.starts_with(kPrefix) ? cause.substr(kPrefix.size()) : cause;
}

std::string failure_of(const std::function<void()>& step) {
  try {
    step();
    return {};
  } catch (const std::exception& error) {
    const std::string cause = cause_of(error);
    return cause.empty() ? "a step failed and gave no reason." : cause;
  }
}

void throw_first_failure(const ByRank<std::string>& failures) {
  const auto* failed = failures.find([](const std::string& failure) { return !failure.empty(); });
  if (failed != nullptr) throw Error("", failed->value);
}

}  // namespace isoshard
