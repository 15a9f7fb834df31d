/* The rest of what NCCL 2.30 exports, so that any program loads. None of these reads its arguments,
 * and C's calling conventions let a caller pass what its own header declares. */
#include "contrib/nccl/report.h"

struct nccl_team {
    int size, rank, stride;
};

#define REFUSE_WITH(type, name, value)                                                             \
    GDA_API type name(void);                                                                       \
    type name(void)                                                                                \
    {                                                                                              \
        report_error(#name, "gdactl does not support this call");                                  \
        return value;                                                                              \
    }
#define REFUSE(name) REFUSE_WITH(ncclResult_t, name, ncclInvalidUsage)

REFUSE(ncclCommGetUniqueId)
REFUSE(ncclCommGrow)
REFUSE(ncclCommMemStats)
REFUSE(ncclCommQueryProperties)
REFUSE(ncclCommResume)
REFUSE(ncclCommRevoke)
REFUSE(ncclCommShrink)
REFUSE(ncclCommSuspend)
REFUSE(ncclParamBind)
REFUSE(ncclParamDumpAll)
REFUSE(ncclParamGet)
REFUSE(ncclParamGetAllParameterKeys)
REFUSE(ncclParamGetParameter)
REFUSE(ncclParamGetStr)
REFUSE(ncclPutSignal)
REFUSE(ncclResetDebugInit)
REFUSE(ncclSignal)
REFUSE(ncclWaitSignal)
REFUSE(ncclWinGetUserPtr)

/* The host's side of NCCL's device API. */
REFUSE(ncclDevCommCreate)
REFUSE(ncclDevCommDestroy)
REFUSE(ncclGetLsaDevicePointer)
REFUSE(ncclGetLsaMultimemDevicePointer)
REFUSE(ncclGetMultimemDevicePointer)
REFUSE(ncclGetPeerDevicePointer)
REFUSE(ncclGinBarrierCreateRequirement)
REFUSE(ncclGinInboxA2ACreateRequirement)
REFUSE(ncclGinOutboxCreateRequirement)
REFUSE(ncclLLA2ACreateRequirement)
REFUSE(ncclLsaBarrierCreateRequirement)
REFUSE_WITH(int, ncclLLA2ACalcSlots, -1)
REFUSE_WITH(int, ncclTeamRankToLsa, -1)
REFUSE_WITH(int, ncclTeamRankToWorld, -1)
REFUSE_WITH(struct nccl_team, ncclTeamLsa, (struct nccl_team){0})
REFUSE_WITH(struct nccl_team, ncclTeamRail, (struct nccl_team){0})
REFUSE_WITH(struct nccl_team, ncclTeamWorld, (struct nccl_team){0})
