// Written by benchmarks/tune/fit_costs.py.
constexpr CostTerms kCostWeights{
    7.32,      // kXBytes
    4.01,      // kYBytes
    0.0491,    // kBusiestSmBytes
    0.387,     // kShortLineBytes
    0.502,     // kLateABytes
    0.738,     // kClusterBBytes
    2.73,      // kLaunch
    0.696,     // kIndexLookup
    0.198,     // kLargestCluster
    0.045,     // kGatherSteps
    0.0718,    // kBlocksOnAnSm
    0.108,     // kBlockSpread
    0.276,     // kLaterWaves
    0.416,     // kLaterRounds
    0.00528,   // kChunksOnAnSm
    0.0127,    // kSumSteps
    0.148,     // kFewRowsWaves
    0.235,     // kUnalignedWaves
    0.0726,    // kScatteredChunks
    0.151,     // kStoreRounds
    0.121,     // kClusterSumRounds
    1.04,      // kSharedMemory
};
