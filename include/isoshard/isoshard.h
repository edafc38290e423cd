// All that a LibTorch program needs. docs/cpp.md is the guide.
#pragma once

#include "isoshard/error.h"
#include "isoshard/job.h"
#include "isoshard/ledger.h"
#include "isoshard/optimizer.h"
