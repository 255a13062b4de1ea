// What every file in cpu/ops includes.
#pragma once

#include "common/call.h"
#include "common/registry.h"
#include "cpu/scratch.h"
#include "cpu/simd/convert.h"
#include "cpu/simd/math.h"
#include "cpu/simd/simd.h"
#include "cpu/threads.h"
