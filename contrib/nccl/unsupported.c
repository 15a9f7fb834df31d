/* The rest of what NCCL 2.32 exports, so that any program loads. None of these reads its arguments,
 * and C's calling conventions let a caller pass what its own header declares. */
#include "contrib/nccl/report.h"

struct nccl_team {
    int size, rank, stride;
};

REFUSE(ncclParamBind)
REFUSE(ncclParamDumpAll)
REFUSE(ncclParamGet)
REFUSE(ncclParamGetAllParameterKeys)
REFUSE(ncclParamGetI8)
REFUSE(ncclParamGetI16)
REFUSE(ncclParamGetI32)
REFUSE(ncclParamGetI64)
REFUSE(ncclParamGetParameter)
REFUSE(ncclParamGetStr)
REFUSE(ncclParamGetU8)
REFUSE(ncclParamGetU16)
REFUSE(ncclParamGetU32)
REFUSE(ncclParamGetU64)
REFUSE(ncclPutSignal)
REFUSE(ncclSignal)
REFUSE(ncclWaitSignal)

/* The host's side of NCCL's device API. */
REFUSE(ncclDevCommCreate)
REFUSE(ncclDevCommDestroy)
REFUSE(ncclGetCftDeviceLeInfo)
REFUSE(ncclGetLsaDevicePointer)
REFUSE(ncclGetLsaMultimemDevicePointer)
REFUSE(ncclGetMultimemDeviceLeInfo)
REFUSE(ncclGetMultimemDevicePointer)
REFUSE(ncclGetPeerDeviceLeInfo)
REFUSE(ncclGetPeerDevicePointer)
REFUSE(ncclGinBarrierCreateRequirement)
REFUSE(ncclGinInboxA2ACreateRequirement)
REFUSE(ncclGinOutboxCreateRequirement)
REFUSE(ncclLLA2ACreateRequirement)
REFUSE(ncclLsaBarrierCreateRequirement)
REFUSE_WITH(ncclLLA2ACalcSlots, int, -1)
REFUSE_WITH(ncclTeamRankToLsa, int, -1)
REFUSE_WITH(ncclTeamRankToWorld, int, -1)
REFUSE_WITH(ncclTeamCft, struct nccl_team, (struct nccl_team){0})
REFUSE_WITH(ncclTeamCftMultimem, struct nccl_team, (struct nccl_team){0})
REFUSE_WITH(ncclTeamLsa, struct nccl_team, (struct nccl_team){0})
REFUSE_WITH(ncclTeamRail, struct nccl_team, (struct nccl_team){0})
REFUSE_WITH(ncclTeamWorld, struct nccl_team, (struct nccl_team){0})
