# The kubelet inside sandbox.sh.
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
address: 127.0.0.1
authentication: {webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
resolvConf: ""
volumePluginDir: /run/flex
makeIPTablesUtilChains: false

# There is no systemd here, and the machine's cgroups, swap and disks are not ours to judge.
cgroupDriver: cgroupfs
cgroupsPerQOS: false
enforceNodeAllocatable: []
failCgroupV1: false
failSwapOn: false
oomScoreAdj: 0
evictionHard: {memory.available: 1Mi}
imageGCHighThresholdPercent: 100
featureGates: {KubeletInUserNamespace: true}

# Attaching and detaching wait for `volumesInUse`, which is reported at this pace.
nodeStatusUpdateFrequency: 2s
