//! Feature gates.

use super::go;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Gates {
    pub topology: bool,
    pub cross_namespace_sources: bool,
    pub attributes_classes: bool,
    pub attach_error_code: bool,
}

const EFFECTIVE: [&str; 6] = [
    "Topology",
    "CrossNamespaceVolumeDataSource",
    "VolumeAttributesClass",
    "MutableCSINodeAllocatableCount",
    "AllAlpha",
    "AllBeta",
];

/// Gates that some stock release accepts and that change nothing here: the sidecars' own, whose behaviour is always
/// on, and those of the Go libraries that they link.
const INERT: &str = "ReleaseLeaderElectionOnExit HonorPVReclaimPolicy \
    APIListChunking APIPriorityAndFairness APIResponseCompression APIServerIdentity APIServerTracing \
    APIServingWithRoutine AggregatedDiscoveryEndpoint AggregatedDiscoveryRemoveBetaType AllowParsingUserUIDFromCertAuth \
    AllowUnsafeMalformedObjectDeletion AnonymousAuthConfigurableEndpoints AuthorizeWithSelectors BtreeWatchCache \
    CBORServingAndStorage ComponentFlagz ComponentSLIs ComponentStatusz ConcurrentWatchObjectDecode \
    ConsistentListFromCache ConstrainedImpersonation ContextualLogging CoordinatedLeaderElection DeclarativeValidation \
    DeclarativeValidationBeta DeclarativeValidationTakeover DetectCacheInconsistency KMSv1 ListFromCacheSnapshot \
    LoggingAlphaOptions LoggingBetaOptions ManifestBasedAdmissionControlConfig MutatingAdmissionPolicy NativeHistograms \
    OpenAPIEnums RemoteRequestHeaderUID ResilientWatchCacheInitialization RetryGenerateName SeparateCacheWatchRPC \
    ShardedListAndWatch SizeBasedListCostEstimate StorageVersionAPI StorageVersionHash \
    StreamingCollectionEncodingToJSON StreamingCollectionEncodingToProtobuf StructuredAuthenticationConfiguration \
    StructuredAuthenticationConfigurationEgressSelector StructuredAuthenticationConfigurationJWKSMetrics \
    StructuredAuthorizationConfiguration TokenRequestServiceAccountUIDValidation UnauthenticatedHTTP2DOSMitigation \
    UnknownVersionInteroperabilityProxy WatchCacheInitializationPostStartHook WatchFromStorageWithoutResourceVersion \
    WatchList";

/// One `Name=true` of the flag, or `None` for an empty one.
pub type Setting = Option<(&'static str, bool)>;

pub fn setting(text: &str) -> Result<Setting, String> {
    if text.trim().is_empty() {
        return Ok(None);
    }
    let (name, value) = text.split_once('=').ok_or("write each gate as Name=true or Name=false")?;
    let known = EFFECTIVE.into_iter().chain(INERT.split(' ')).find(|known| *known == name.trim());
    let name =
        known.ok_or_else(|| format!("unknown gate {name}; those with an effect are {}", EFFECTIVE.join(", ")))?;
    Ok(Some((name, go::boolean(value.trim())?)))
}

impl Gates {
    pub fn new(settings: &[Setting]) -> Self {
        let get = |name| settings.iter().flatten().rfind(|(gate, _)| *gate == name).map(|(_, on)| *on);
        Self {
            topology: get("Topology").unwrap_or(true),
            cross_namespace_sources: get("CrossNamespaceVolumeDataSource").or(get("AllAlpha")).unwrap_or(false),
            attributes_classes: get("VolumeAttributesClass").unwrap_or(true),
            attach_error_code: get("MutableCSINodeAllocatableCount").or(get("AllBeta")).unwrap_or(true),
        }
    }
}
