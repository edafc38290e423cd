// From evidence to verdicts: each parameter's cause, then patterns among them, then a summary.
#pragma once

#include <c10/util/StringUtil.h>

#include <iomanip>
#include <string>
#include <vector>

#include "isoshard/comparison.h"
#include "parity/evidence.h"
#include "parity/expectation.h"

namespace isoshard::parity {

// A cause, with the words that go with it.
struct Naming {
  Cause cause;
  std::string explanation;
  std::string fix;

  void give_to(Verdict& verdict, Confidence confidence = Confidence::Likely) const {
    verdict.cause = cause;
    verdict.confidence = confidence;
    verdict.explanation = explanation;
    verdict.fix = fix;
    verdict.factor = Verdict::kUnset;
  }
};

// Names the cause of one parameter's difference, and its fix. `any_weights_differ` is for the whole run.
void name_cause(const Pair& pair, const Evidence& evidence, const Expectation& expectation, bool any_weights_differ,
                Verdict& verdict);

// Names causes that no one tensor shows: they are told from which tensors differ, and from the rows of a table.
// `verdicts` are by pair, and have their own causes already.
void name_patterns(const Evidence& evidence, const Expectation& expectation, std::vector<Verdict>& verdicts);

// If noise could explain every finding, they become rounding of unknown confidence, with the run that would tell.
void leave_undecided(const Evidence& evidence, const Expectation& expectation, std::vector<Verdict>& verdicts);

// Puts the worst verdicts first, and says in plain words what they add up to.
void summarise(Diagnosis& diagnosis);

inline constexpr const char* kHowToMatch =
    "Stock runs cannot be made to match bit for bit, since they round and add in other orders. Under `isoshard run "
    "--reproducible` they do, given the same micro-batches, dtypes and kind of device.";

// Numbers as the reports write them.
inline std::string number(double value) { return c10::str(std::setprecision(value < 1e3 ? 3 : 6), value); }
inline std::string percent(double share) { return c10::str(std::setprecision(share < 0.1 ? 2 : 3), 100 * share, '%'); }

}  // namespace isoshard::parity
