#include "isoshard/ledger_lines.h"

#include <ATen/core/functional.h>

#include <algorithm>
#include <charconv>
#include <cmath>

#include "parity/json.h"

namespace isoshard {
namespace {

// The shortest that reads back as the same double. What is not finite is spelt as Python's reader wants it.
std::string json_number(double value) {
  if (!std::isfinite(value)) return std::isnan(value) ? "NaN" : value > 0 ? "Infinity" : "-Infinity";
  std::array<char, 32> digits{};
  return {digits.data(), std::to_chars(digits.begin(), digits.end(), value).ptr};
}

}  // namespace

// Every line ends with a list, which is how a reader knows that it is whole.
std::string ledger_header(const std::vector<std::string>& parameters, const Named<std::string>& set_up,
                          bool is_reproducible) {
  std::vector<std::string> facts;
  for (const auto& [name, value] : set_up) facts.push_back(json::member(name, json::text(value)));
  return json::object(
      {json::member("format", json::text(kLedgerFormat)), json::member("version", std::to_string(kLedgerVersion)),
       json::member("is_reproducible", is_reproducible ? "true" : "false"), json::member("set_up", json::object(facts)),
       json::member("parameters", json::texts(parameters))});
}

std::string ledger_step(std::int64_t step, const Named<std::vector<std::uint32_t>>& fingerprints,
                        const std::vector<double>& rates, std::vector<std::int64_t> ranks) {
  std::vector<std::string> members{json::member("step", std::to_string(step))};
  for (const auto& [name, array] : fingerprints) members.push_back(json::member(name, ledger_array(array)));
  members.push_back(json::member("lr", '[' + c10::Join(",", c10::fmap(rates, json_number)) + ']'));
  // Ranks that repeat are written once.
  const std::int64_t period = ranks.empty() ? 0 : std::ranges::max(ranks) + 1;
  if (period < std::ssize(ranks) && std::equal(ranks.begin() + period, ranks.end(), ranks.begin()))
    ranks.resize(period);
  members.push_back(json::member("ranks", json::numbers(ranks)));
  return json::object(members);
}

// Little-endian words, in Base64.
std::string ledger_array(const std::vector<std::uint32_t>& fingerprints) {
  constexpr std::string_view kLetters = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  const std::size_t bytes = 4 * fingerprints.size();
  const auto byte = [&](std::size_t at) { return at < bytes ? (fingerprints[at / 4] >> (at % 4 * 8)) & 0xff : 0; };
  std::string text;
  for (std::size_t at = 0; at < bytes; at += 3) {
    const std::uint32_t bits = byte(at) << 16 | byte(at + 1) << 8 | byte(at + 2);
    for (std::size_t part = 0; part < 4; ++part)
      text += at + part > bytes ? '=' : kLetters[bits >> (18 - 6 * part) & 63];
  }
  return json::text(text);
}

}  // namespace isoshard
