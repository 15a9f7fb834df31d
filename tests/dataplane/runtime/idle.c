/* Calls that have nothing to do where every launch has ended when it returns. Without the runtime's
 * header they can share one body, since they read no argument. */
#ifdef GDA_HIP
#define NAMED(name) hip##name
#else
#define NAMED(name) cuda##name
#endif

#define SUCCEEDS(name)                                                                             \
    int NAMED(name)(void);                                                                         \
    int NAMED(name)(void)                                                                          \
    {                                                                                              \
        return 0;                                                                                  \
    }

SUCCEEDS(DeviceSetLimit)
SUCCEEDS(DeviceSynchronize)
SUCCEEDS(EventDestroy)
SUCCEEDS(EventQuery)
SUCCEEDS(EventRecord)
SUCCEEDS(EventSynchronize)
SUCCEEDS(FuncSetAttribute)
SUCCEEDS(GraphAddDependencies)
SUCCEEDS(GraphAddDependencies_v2)
SUCCEEDS(GraphAddEventRecordNode)
SUCCEEDS(GraphAddEventWaitNode)
SUCCEEDS(GraphGetNodes)
SUCCEEDS(GraphMemAllocNodeGetParams)
SUCCEEDS(GraphNodeGetType)
SUCCEEDS(GraphRemoveDependencies)
SUCCEEDS(GraphRemoveDependencies_v2)
SUCCEEDS(GraphUpload)
SUCCEEDS(StreamSynchronize)
SUCCEEDS(StreamUpdateCaptureDependencies)
SUCCEEDS(StreamUpdateCaptureDependencies_v2)
SUCCEEDS(StreamWaitEvent)
SUCCEEDS(ThreadExchangeStreamCaptureMode)
SUCCEEDS(UserObjectRelease)
